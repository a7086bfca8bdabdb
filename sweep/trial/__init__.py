"""What runs inside a worker process: building, the training step, and measuring it."""
