"""The models that the built-in loop trains."""
