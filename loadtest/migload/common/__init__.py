"""What every layer shares: errors, units, files, processes and progress."""
