"""Questions that take many runs: capacity, comparison, profiles and power tuning."""
