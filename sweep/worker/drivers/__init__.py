"""What makes training steps happen."""
