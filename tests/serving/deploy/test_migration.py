"""The README's commands from one layout to the next, replayed on a list of Deployments."""

import json
import re
from collections import Counter

import pytest
import yaml

from migload import api
from migload.common.errors import BadInput
from migload.scenario.files import build_scenario, load_scenario
from migload.serving.deploy.settings import PlanFacts, PlannedStep, Settings
from migload.serving.deploy.topology import build_topology
from migload.serving.deploy.writer import write_deployment
from support.commands import ROOT
from support.manifests import TWO_MODELS, commands, documents, gpu


def servers(file):
    found = documents(file, "Deployment").items()
    return {name: item["spec"] for name, item in found if not name.startswith("router")}


def replay(before, after):
    """The servers of each model after each step that starts or stops any."""
    running, counts = servers(before / "servers.yaml"), []
    configs = documents(after / "gpu-operator.yaml", "ConfigMap")["migload-mig-config"]["data"]["config.yaml"]
    routers = str(documents(after / "routers.yaml", "ConfigMap"))
    for step in re.split(r"\n\d+\. ", (after / "README.md").read_text()):
        for name in re.findall(r"partition.sh .* (migload-\w+)", step):
            assert name in yaml.safe_load(configs)["mig-configs"]
        for names in (gone := re.findall("delete deployment --cascade=foreground (.*)", step)):
            for name in names.split():
                del running[name]
        for file in (files := re.findall(r"apply -f (step-.*)", step)):
            running |= servers(after / file)
        if gone or files:
            labels = [
                s["template"]["metadata"]["labels"] for s in running.values() for _ in range(s["replicas"])
            ]
            assert all(f"server {pod['migload/group']}.@" in routers for pod in labels)
            counts.append(Counter(pod["migload/serves"].removeprefix("model-") for pod in labels))
    assert running == servers(after / "servers.yaml")
    return counts


@pytest.fixture
def migrate(tmp_path):
    def write(old, new, steps, **keys):
        first, second = (
            build_topology(build_scenario(TWO_MODELS | {"layouts": {"x": {"gpus": gpus}}}), None, "a100-80gb")
            for gpus in (old, new)
        )
        later = Settings(plan=PlanFacts({}, steps=steps), before=first, **keys)
        for name, topology, settings in (("old", first, Settings(**keys)), ("new", second, later)):
            write_deployment(topology, "kubernetes", settings, tmp_path / "s.yaml", tmp_path / name)
        return tmp_path / "old", tmp_path / "new"

    return write


OLD = [gpu(0, a=7), gpu(0, b=7), gpu(1, a=4, b=3), gpu(2, b=7)]
NEW = [gpu(0, a=7), gpu(0, "3g", b=2), gpu(1, a=5, b=2), gpu(3, a=7), gpu(3, b=7)]


@pytest.mark.parametrize("dra", [False, True])
def test_the_commands_follow_the_plans_steps(migrate, dra):
    steps = [PlannedStep(None, 3), PlannedStep(None, 4), PlannedStep(2, 2, start=4)]
    steps += [PlannedStep(None, None, spare=0), PlannedStep(1, 1), PlannedStep(None, None, spare=0)]
    old, new = migrate(OLD, NEW, [*steps, PlannedStep(3, None)], dra=dra)
    counts = [(count["a"], count["b"]) for count in replay(old, new)]
    assert counts == [(18, 24), (19, 23), (19, 30), (19, 25), (19, 18), (19, 11)]
    cuts = [
        re.sub(r'.*" | migload-\w+', "", command) for command in commands(new) if "partition.sh" in command
    ]
    assert cuts == ["3", "spare-0", "0 1"]
    assert "No plan has checked" not in (new / "README.md").read_text()


def test_steps_that_do_not_fit_the_nodes_give_way_to_an_unchecked_order(migrate):
    old, new = migrate(OLD, NEW, [PlannedStep(3, 2)])
    assert [(count["a"], count["b"]) for count in replay(old, new)] == [
        (18, 24),
        (18, 19),
        (19, 18),
        (19, 11),
    ]
    assert "No plan has checked" in (new / "README.md").read_text()


def test_node_pools_grow_first_and_shrink_last(migrate):
    _, new = migrate([gpu(0, a=7), gpu(1, b=7)], [gpu(0, a=7), gpu(1, "3g", b=2)], [], managed="aks")
    found = re.findall(r"nodepool (\w+) .*--node-count (\d)|(servers.yaml --prune)", "\n".join(commands(new)))
    assert ["".join(words) for words in found] == ["add1", "servers.yaml --prune", "scale1"]


def test_a_fleet_that_no_pool_holds_cannot_be_moved_as_one(tmp_path):
    mixed, alike = (
        build_topology(
            build_scenario({"workloads": [{"model": "m", "rate": 1}], "layouts": {"x": cut}}), None, "h100"
        )
        for cut in ("4g+3g", "2x3g")
    )
    with pytest.raises(BadInput, match="Add --fresh"):
        write_deployment(
            alike, "kubernetes", Settings(managed="gke", before=mixed), tmp_path / "s.yaml", tmp_path / "d"
        )


@pytest.mark.slow
def test_a_plan_from_an_earlier_one_is_reached_by_its_steps(planned, deploy_plan, tmp_path):
    scenario = load_scenario(ROOT / "examples/fleet.yaml")
    more = scenario.model_copy(update={"workloads": tuple(w.scaled(12) for w in scenario.workloads)})
    profile, grown = ROOT / "examples/made-up-profile.csv", tmp_path / "grown"
    api.plan(more, profile, start_from=planned, survive_gpu_loss=True, out=grown)
    counts = replay(deploy_plan(planned, out="old"), new := deploy_plan(grown, out="new"))
    sizes = json.loads((grown / "plan.json").read_text())["models"]
    assert counts[-1] == {model: size["slices"] for model, size in sizes.items()}
    assert "No plan has checked" not in (new / "README.md").read_text()
    assert "keep the SLOs only up to" in (new / "README.md").read_text()
    assert not list(deploy_plan(grown, "--fresh").glob("step-*"))
