"""The real run of the built-in loop, and its checkpoints."""
