"""Search the settings for the most throughput under a memory cap."""
