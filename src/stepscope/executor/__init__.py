"""Where per-rank work runs: in this process, in a pool of local ones, or on the user's Ray cluster."""
