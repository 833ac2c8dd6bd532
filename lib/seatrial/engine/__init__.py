"""The Prefect tasks and flows."""
