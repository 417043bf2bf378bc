"""A server whose scheduler is unknown, as its throughput at each concurrency shows it."""
