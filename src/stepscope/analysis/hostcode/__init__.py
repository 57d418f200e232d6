"""Time in which the host runs Python, waits, collects garbage or compiles, and runs no operator."""
