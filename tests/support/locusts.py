"""Locust's objects inside the test process, and stand-ins for the processes around them."""

import os
from unittest import mock

import gevent
import gevent.queue
import numpy as np

from migload.common.channel import Closed
from migload.load.messages import RecordBatch
from migload.load.outcomes import NEVER, OPTIONAL
from migload.results.records import ROW

# Only for this import: a Locust that a test starts as a command must still patch itself.
with mock.patch.dict(os.environ, LOCUST_SKIP_MONKEY_PATCH="1"):
    import locust.argument_parser
    import locust.env

    from migload.swarm.options import add_options


def environment(*flags):
    """An environment with a local runner, and migload's options parsed from `flags`."""
    parser = locust.argument_parser.get_parser(default_config_files=[])
    add_options(parser)
    made = locust.env.Environment(parsed_options=parser.parse_args(["--headless", *flags]))
    made.create_local_runner()
    return made


def until(condition):
    """Let the other greenlets run."""
    with gevent.Timeout(30):
        while not condition():
            gevent.sleep(0.001)


def batch(*latencies_ms, worker=0, scheduled_s=1.0):
    rows = np.zeros(len(latencies_ms), ROW)
    for name in OPTIONAL:
        rows[name] = NEVER
    rows["scheduled_ns"] = rows["sent_ns"] = round(scheduled_s * 1e9)
    rows["done_ns"] = rows["scheduled_ns"] + np.array(latencies_ms) * 1e6
    return RecordBatch(worker, rows.tobytes(), [""], round(scheduled_s * 1e9))


class SupervisorEnd:
    """A channel whose other end is the test."""

    def __init__(self):
        self.heard, self._said = [], gevent.queue.Queue()

    def say(self, message):
        """None is the supervisor's death."""
        self._said.put(message)

    def send(self, message):
        self.heard.append(message)

    def receive(self):
        if (message := self._said.get()) is None:
            raise Closed
        return message

    def close(self):
        self.say(None)
