"""From files and datasets to the micro-batches of each step."""
