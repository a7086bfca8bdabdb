"""The speed settings, applied to a model. Workers and `sweep.apply` share this code."""
