"""Choose the next point from what was seen so far. Nothing here runs a trial."""
