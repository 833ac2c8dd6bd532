"""The real engine, record and history in a scripted world. See docs/testing.md."""
