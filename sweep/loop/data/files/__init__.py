"""Read the user's data files into token ids."""
