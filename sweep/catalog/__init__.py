"""Which settings and model sources exist. Nothing here imports torch."""
