"""One model of the step: a ledger of each rank's own time, and a replay that says what an edit of it would save."""
