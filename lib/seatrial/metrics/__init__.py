"""Read metrics from files and logs."""
