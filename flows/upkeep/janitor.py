"""Removes what no run is going to clean up."""

from seatrial import janitor as janitor
