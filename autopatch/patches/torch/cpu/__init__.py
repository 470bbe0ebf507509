"""Makes the CPU give the results that a script expects of a GPU."""
