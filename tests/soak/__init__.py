"""A night under seeded faults, and its audit. See docs/testing.md; tests/deployed/test_soak.py runs it."""
