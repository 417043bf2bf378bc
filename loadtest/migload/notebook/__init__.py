"""Results as programs and notebooks get them: they show themselves, and give a table."""
