"""The `locust` command, as a supervisor starts it."""

from functools import cache
from importlib import metadata

# gevent reads every installed package's entry points twice for each module that it patches.
_entry_points = metadata.entry_points
metadata.entry_points = cache(_entry_points)  # type: ignore[assignment]

from locust.main import main  # noqa: E402

metadata.entry_points = _entry_points
main()  # type: ignore[no-untyped-call]
