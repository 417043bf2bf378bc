"""A real engine process with no Locust around it, which saves seconds in each test."""

import socket
import subprocess
import sys
import time
from dataclasses import dataclass

import numpy as np

from migload.common.channel import Channel
from migload.common.plain import to_plain
from migload.load import messages
from migload.load.schedules.schedule import run_length_s
from migload.results.collect import summarise
from migload.results.manifest import Manifest
from migload.results.records import Records
from migload.results.storage import ErrorTable
from migload.results.summary import Summary
from migload.run.endpoints import given_endpoints
from migload.run.targets import Targets
from migload.scenario.files import build_scenario, scenario_content


@dataclass
class Driven:
    records: Records
    summary: Summary
    origin_s: float
    inputs: dict

    @property
    def result(self):
        return next(iter(self.summary.workloads.values()))


def drive(url, *workloads, during=None, **keys):
    """`during(engine, channel)` is called once the load has begun."""
    content = {"duration": "0.4s", "warmup": 0, "endpoints": [url] if isinstance(url, str) else url}
    scenario = build_scenario(content | keys | {"workloads": workloads})
    with Targets(scenario, given_endpoints(scenario)) as targets:
        targets.probe(scenario)
        return _drive(scenario, targets, during)


def _drive(scenario, targets, during):
    job = targets.job(scenario, run_length_s(scenario))
    ours, theirs = socket.socketpair()
    command = [sys.executable, "-m", "migload.load.engine", str(theirs.fileno())]
    with subprocess.Popen(command, pass_fds=[theirs.fileno()]) as engine, ours:
        theirs.close()
        channel = Channel(ours)
        channel.send(messages.Prepare(to_plain(job), [], job.warmup_s))
        assert channel.receive() == messages.EngineReady(0)
        origin_ns = time.monotonic_ns() + 30_000_000
        channel.send(messages.Start(origin_ns))
        if during:
            during(engine, channel)
        table, rows = ErrorTable(), []
        while isinstance(message := channel.receive(), messages.RecordBatch):
            rows.append(table.decode(vars(message)))
    records = Records.from_rows(np.concatenate(rows), table.messages)
    assert message.scheduled == len(records)
    manifest = Manifest(
        scenario=scenario_content(scenario),
        endpoints=targets.endpoints,
        warmup_s=scenario.warmup,
        duration_s=message.end_ns / 1e9 - scenario.warmup,
        complete=True,
        inputs=targets.inputs(scenario),
        warnings=[*targets.warnings(scenario), *message.warnings],
    )
    return Driven(records, summarise(manifest, records), origin_ns / 1e9, manifest.inputs)
