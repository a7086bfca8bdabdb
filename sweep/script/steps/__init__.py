"""Follow the script's steps in a trial or in the real run."""
