"""The process that starts the script, and hears from it."""
