"""One offline page for a Report or a Diff. Python says what each panel holds, and the scripts only draw it."""
