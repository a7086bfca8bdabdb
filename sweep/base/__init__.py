"""What every other part may use: errors, files, sizes and statistics."""
