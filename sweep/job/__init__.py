"""What is being trained: the user's script, or the built-in loop.

A `Job` answers every question in which the two differ, and a `Plan` those of a study.
"""
