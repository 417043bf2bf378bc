from support.hosts import host, make_host

__all__ = ["host", "make_host"]
