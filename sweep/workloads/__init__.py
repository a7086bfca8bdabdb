"""Models, losses and data: everything that a training step works on."""
