"""The optimizer's side of a step, in the built-in loop and under `sweep.apply`."""
