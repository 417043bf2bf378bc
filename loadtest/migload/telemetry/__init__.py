"""Power sources and Triton's own statistics."""
