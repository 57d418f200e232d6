"""The planted-fault suite: real training runs, each with one known fault, and a twin of each without it."""
