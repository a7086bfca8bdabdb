"""See the script's steps, and count what is in them."""
