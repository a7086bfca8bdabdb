"""Measure memory, and hold it to the cap."""
