"""Reach the trainers that run a script's loop."""
