"""A real suite that runs anywhere, in seconds."""
