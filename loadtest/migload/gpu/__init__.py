"""MIG geometry, and the only code that calls NVML."""
