"""The locustfile. `locust -f THIS_FILE --help` lists its options, under "migload"."""

from migload.swarm.plugin import TritonUser

__all__ = ["TritonUser"]
