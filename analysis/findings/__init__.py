"""What a run's records show."""
