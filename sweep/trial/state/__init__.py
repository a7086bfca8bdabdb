"""Find what the user's objects keep from step to step."""
