"""Publishes the report each morning, and tells teams of suites that did not run."""

from seatrial import digest as digest
