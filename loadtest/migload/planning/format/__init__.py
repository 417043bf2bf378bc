"""The parts of `plan.json`."""
