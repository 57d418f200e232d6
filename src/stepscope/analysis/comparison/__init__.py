"""Two sets of runs: whether the step changed, by how much, and where."""
