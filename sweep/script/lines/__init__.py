"""Find the lines of the user's own code that still cost a step the most time."""
