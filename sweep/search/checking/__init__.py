"""Check that a winner trains as the untouched job does."""
