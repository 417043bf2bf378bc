"""Keeps every core from halting, without taking time from anything else.

A hypervisor can take milliseconds to wake a halted core, which would pass for latency at each hop.
"""

import os
import sys
from contextlib import ExitStack, contextmanager

from migload.common.processes import Child, usable_cpus

# Linux may share the cores between sessions first, so the spinner's session gets the least weight too.
SPIN = """
import contextlib, os, pathlib
os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
with contextlib.suppress(OSError):
    pathlib.Path("/proc/self/autogroup").write_text("19")
while True:
    os.sched_yield()
"""


@contextmanager
def awake_cores():
    with ExitStack() as stack:
        for cpu in usable_cpus() if hasattr(os, "SCHED_IDLE") else ():
            stack.enter_context(Child([sys.executable, "-c", SPIN], cpus=[cpu]))
        yield
