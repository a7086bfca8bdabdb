"""The stored formats, the run folder, and what follows from records alone."""
