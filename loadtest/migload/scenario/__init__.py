"""The user's scenario file, as validated and frozen objects."""
