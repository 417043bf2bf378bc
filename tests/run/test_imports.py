"""What each process of a plain run has loaded, which decides its memory and the time to its first request."""

import json

import pytest

from support.commands import locust, migload
from support.queue_server import queue_server
from support.scenarios import write_scenario
from support.token_server import token_server

pytestmark = pytest.mark.slow

NOTING = """
import os, sys, time

class Noting:
    log = open(os.path.join(os.path.dirname(__file__), f"{os.getpid()}.imports"), "w", buffering=1)
    print(*sys.orig_argv, file=log)

    @classmethod
    def find_spec(cls, name, *_):
        print(time.monotonic_ns(), name, file=cls.log)

sys.meta_path.insert(0, Noting)
"""
HEAVY = {
    *(
        "numpy",
        "pydantic",
        "pyarrow",
        "pandas",
        "scipy",
        "numba",
        "torch",
        "plotly",
        "jinja2",
        "rich",
        "typer",
    ),
    *("grpc", "google.protobuf", "tritonclient", "pynvml", "ssl", "_hashlib", "locust", "charset_normalizer"),
    *("migload.serving", "migload.report", "migload.simulation", "migload.readers.tables"),
}
SUPERVISOR = {"numpy", "pydantic", "charset_normalizer"}
# All that Locust itself imports.
LOCUST = {"locust", "jinja2", "charset_normalizer", "ssl", "_hashlib"}
ENGINE = {"numpy"}


def loaded(program, folder, workload, url):
    """By process, the heavy modules until the load's end, and all that were imported during the load."""
    (folder / "sitecustomize.py").write_text(NOTING)
    path = write_scenario(folder, workload | {"rate": 40}, endpoints=[url], duration="1.5s")
    flags = ["run"] if program is migload else ["--headless", "--scenario"]
    done = program(*flags, path, "--out", folder / "out", env={"PYTHONPATH": folder})
    assert "/s" in done.stderr, done.stderr
    start_ns = json.loads((folder / "out" / "run.json").read_text())["clock_origin_ns"]
    heavy, late = {}, []
    for log in folder.glob("*.imports"):
        command, *lines = log.read_text().splitlines()
        name = "engine" if "load.engine" in command else "locust" if " -f " in command else "supervisor"
        times_s = {module: (int(at_ns) - start_ns) / 1e9 for at_ns, module in map(str.split, reversed(lines))}
        heavy[name] = {module for module in HEAVY if times_s.get(module, 2) < 1.5}
        late += [(name, module) for module, at_s in times_s.items() if 0 < at_s < 1.5]
    return heavy, late


def test_a_run_on_a_grpc_endpoint_loads_only_what_it_needs_and_all_before_the_load(tmp_path):
    with queue_server(workers=0) as server:
        heavy, late = loaded(migload, tmp_path, {"model": "m", "slo": {"p50": "5s"}}, server.url)
    assert heavy == {
        "supervisor": SUPERVISOR | {"typer", "google.protobuf"},
        "locust": LOCUST,
        "engine": ENGINE,
    }
    assert not late


def test_so_does_a_run_of_tokens_under_the_users_own_locust(tmp_path):
    workload = {"model": "plain", "output_tokens": 2, "slo": {"ttft": {"p50": "5s"}}}
    with token_server() as server:
        heavy, late = loaded(locust, tmp_path, workload, server.url)
    hashing = {"supervisor": SUPERVISOR | {"ssl", "_hashlib"}, "engine": ENGINE | {"_hashlib"}}
    assert heavy == hashing | {"locust": LOCUST}
    assert not late
