"""Answers that need no server: simulation, fleet plans and spot capacity."""
