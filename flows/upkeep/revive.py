"""Starts a crashed run of a suite again. An automation calls it."""

from seatrial import revive as revive
