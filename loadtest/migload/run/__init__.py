"""The supervisor of one run."""
