"""Trials of the built-in loop, and what is done before and after them."""
