"""See the script's steps, and follow them in a trial or in the real run."""
