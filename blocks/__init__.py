"""This installation: its sites and its images."""
