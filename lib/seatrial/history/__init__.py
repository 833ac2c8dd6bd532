"""Keep results."""
