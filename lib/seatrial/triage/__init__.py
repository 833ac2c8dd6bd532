"""Read a failed log, and say what failed and whose fault it is."""
