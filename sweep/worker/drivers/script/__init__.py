"""The user's own training script as the driver: start it, watch its steps, and change it."""
