"""Decide what a run means."""
