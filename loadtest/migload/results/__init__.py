"""The run folder, and everything computed from it."""
