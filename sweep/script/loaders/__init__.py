"""The script's DataLoaders: what they yield, and their workers."""
