"""One result of every kind, made by the real commands. The simulator stands in for the servers."""

import io
import math
import sys
import time
from contextlib import chdir, nullcontext, redirect_stderr, redirect_stdout
from types import SimpleNamespace
from unittest.mock import patch

from migload.cli.main import app
from migload.common.progress import keeping_warnings
from migload.common.yaml_files import dump_yaml
from migload.profiles.curves import Profile
from migload.profiles.rows import ProfileRow, read_profile, write_profile
from migload.report.run import write_run_report
from migload.results.folder import save_run
from migload.results.manifest import Origin
from migload.simulation.prediction import save_prediction
from migload.simulation.simulate import simulate
from support.commands import ROOT
from support.made_up_engines import TIMES, columns

EXAMPLES = ROOT / "examples"
_A100 = {"type": "a100-80gb"}
TENSORS = {
    "duration": "4s",
    "warmup": "1s",
    "profile": "profile.csv",
    "workloads": [
        {"model": "resnet50", "rate": 150, "slo": "p95=60ms"},
        {"name": "ranker", "model": "bert", "rate": 60, "slo": "p90=100ms"},
    ],
    "layouts": {
        name: _A100 | {"slices": [{"slice": size, "models": [model]} for model in ("resnet50", "bert")]}
        for name, size in (("small", "1g.10gb"), ("large", "2g.20gb"))
    },
}
TOKENS = TENSORS | {
    "duration": "30s",
    "warmup": "5s",
    "workloads": [
        {"name": "embed", "model": "bert", "rate": 5},
        {"model": "chat", "api": "chat", "after": "embed", "prompt_tokens": 500, "output_tokens": 40}
        | {"slo": "ttft.p95=150ms,tpot.p97.5=50ms,end_to_end.ttft.p90=400ms"},
    ],
    "layouts": {"pair": _A100 | {"slices": [{"slice": "1g.10gb", "models": [m]} for m in ("bert", "chat")]}},
}
_EMULATED = "--emulate profile.csv"
COMMANDS = {
    "simulation": "simulate tokens.yaml --gpu-type h100-80gb",
    "capacity": f"capacity tensors.yaml {_EMULATED} --max-time 12s -t 3s",
    "sweep": f"capacity tensors.yaml {_EMULATED} --rates 150:600:450",
    "comparison": f"compare tensors.yaml {_EMULATED} --max-time 20s --max-rate 500",
    "peak": "simulate tensors.yaml --peak --gpu-type h100-80gb",
    "plan": "plan tensors.yaml --rate-scale 4 --yes",
    "confirmation": f"confirm plan {_EMULATED}",
    "power": f"power tune {EXAMPLES}/made-up-sweep.csv",
    "spot-serving": "spot serve plan --on-demand-price 4.1 --spot-price 1.3 --preemption-rate 2/day "
    "--recovery 15m",
    "spot-training": f"spot train --prices {EXAMPLES}/spot/made-up-prices.csv --workers 8 --iterations 500 "
    "--step-time 4s --deadline 2h",
}


def write_inputs(folder):
    place = {"model": "chat", "gpu_type": "a100-80gb", "slice": "1g.10gb", "origin": "made-up"}
    rows = [
        *read_profile(EXAMPLES / "made-up-profile.csv"),
        ProfileRow(**place | columns() | TIMES._asdict()),
    ]
    write_profile(folder / "profile.csv", rows)
    for name, content in {"tensors": TENSORS, "tokens": TOKENS}.items():
        (folder / f"{name}.yaml").write_text(dump_yaml(content))


def run_command(folder, line, ctrl_c_at_s=math.inf):
    """What it prints, run in this process. A live run is simulated instead, and stored as a live one is."""

    clock = SimpleNamespace(now_s=0.0, monotonic=lambda: clock.now_s, strftime=time.strftime)

    def measure(scenario, layout, out):
        if clock.now_s >= ctrl_c_at_s:
            raise KeyboardInterrupt
        played = simulate(scenario, Profile.load(folder / "profile.csv"), layout, ranged=False)
        clock.now_s += played.manifest.warmup_s + played.manifest.duration_s
        played.manifest.origin = Origin(kind="emulated")
        return save_run(out, played.manifest, played.records)

    def open_testbed(_, layout, *__):
        testbed = SimpleNamespace(servers=[], settle=lambda wait_s: None)
        testbed.measure = lambda scenario, out, *_, **__: measure(scenario, layout, out)
        return nullcontext(testbed)

    def run_scenario(scenario, *, layout, out, **_):
        save_prediction(run := measure(scenario, layout, out))
        write_run_report(run)
        return run

    with (
        chdir(folder),
        redirect_stdout(terminal := io.StringIO()),
        redirect_stderr(terminal),
        keeping_warnings(),
        patch.object(sys, "argv", ["migload", *line.split()]),
        patch("migload.studies.runner.time", clock),
        patch("migload.studies.runner.open_testbed", open_testbed),
        patch("migload.studies.confirm.study.run_scenario", run_scenario),
    ):
        app(line.split(), standalone_mode=False)
    return terminal.getvalue()
