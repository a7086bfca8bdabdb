"""One run in one folder: its attempts, and resuming it."""
