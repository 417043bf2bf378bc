"""Arrival schedules, payloads, transports and the engine process."""
