"""A training job beside a served model."""

import os
import signal

import psutil
import pytest

from migload.common.errors import BadInput
from migload.run.neighbours import Neighbours
from migload.run.options import RunOptions
from migload.run.testbed import open_testbed
from migload.scenario.files import build_scenario
from migload.serving.emulation import Emulation
from migload.serving.layout import cpu_slices
from support.commands import wait_until
from support.factories.nets import source
from support.triton import echo_model


def beside(train, folder):
    content = {
        "duration": "0.5s",
        "warmup": "0s",
        "models": {"net": source("paced")},
        "workloads": [{"model": "m", "rate": 20}],
        "layouts": {"shared": [{"slice": "1cpu", "neighbour": {"train": train, "batch": 4}}]},
    }
    return build_scenario(content, folder)


def trainers():
    children = (child for child in psutil.Process().children() if child.status() != psutil.STATUS_ZOMBIE)
    return [child for child in children if "migload.run.training_child" in child.cmdline()]


@pytest.mark.slow
def test_a_run_says_that_it_had_a_neighbour_on_its_slice(tmp_path):
    echo_model(tmp_path / "model_repository", "m")
    scenario = beside("net", tmp_path)
    with open_testbed(scenario, None, tmp_path / "logs", RunOptions(quiet=True)) as testbed:
        run = testbed.measure(scenario, tmp_path / "run")
        (trainer,) = trainers()
        assert tuple(trainer.cpu_affinity()) == testbed.fleet.servers[0].where.cpus
    (said,) = (warning for warning in run.summary.warnings if "neighbour" in warning)
    assert "had a neighbour on 1cpu: it trained net at batch 4" in said
    assert ", 0 steps" not in said
    assert not trainers()


@pytest.mark.slow
def test_a_neighbour_that_dies_is_reported_and_started_again(tmp_path):
    scenario, warnings = beside("net", tmp_path), []
    with Neighbours(cpu_slices(scenario.layouts["shared"]), tmp_path) as jobs:
        jobs.start(scenario)
        (pid,) = jobs.pids()
        with jobs.watching(warnings):
            os.kill(pid, signal.SIGTERM)
            wait_until(lambda: not jobs.pids())
        assert "died, so part of this run went without it" in warnings[0]
        jobs.start(scenario)
        assert jobs.pids() == {trainer.pid for trainer in trainers()} != set()


def test_a_mistyped_neighbour_is_refused_before_any_server_starts(tmp_path):
    testbed = open_testbed(beside("resnet-18", tmp_path), None, tmp_path / "logs", RunOptions())
    with pytest.raises(BadInput, match="Did you mean 'resnet18'"), testbed:
        pass


def test_emulation_says_that_it_leaves_neighbours_out(tmp_path):
    scenario = beside("net", tmp_path)
    held = Emulation(None, lambda *_: {1: 0.01}).plan_slices(scenario, "shared")
    with Neighbours(held.slices, tmp_path) as jobs:
        jobs.start(scenario)
        assert not trainers()
    assert held.warnings == ["Emulation leaves the training neighbours out. Measure their effect on a GPU."]
