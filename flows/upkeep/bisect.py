"""Finds the first bad nightly image for a test. A person starts it."""

from seatrial import bisect as bisect
