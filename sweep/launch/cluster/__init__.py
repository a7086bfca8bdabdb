"""Attempts under torchrun and Slurm."""
