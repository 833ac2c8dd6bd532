"""This installation: its sites, its images and its files."""
