"""Backends that run inside Triton's Python stub. They import nothing from migload."""
