"""Generated deployments, checked by Compose itself, by Kubernetes' client models and by the real Triton."""

import json
import re
import shlex
import shutil
import subprocess
import sys

import pytest
import yaml
from typer.testing import CliRunner

from migload.cli.main import app
from migload.common.errors import BadInput
from migload.gpu.parted import read_parted
from migload.models.config import read_config
from migload.scenario.files import load_scenario
from support.commands import ROOT, migload
from support.manifests import check_model, objects
from support.triton import onnx_model

TARGETS = ("compose", "kubernetes", "mig-parted")
ODD_NAME = "a $HOME $(id) 'b'"
TUNED = {"slice": "3g", "max_batch": 4, "instances": 2}
LISTING = """\
GPU 0: NVIDIA A100-SXM4-80GB (UUID: GPU-a)
  MIG 3g.40gb     Device  0: (UUID: MIG-other)
GPU 1: NVIDIA A100-SXM4-80GB (UUID: GPU-b)
  MIG 2g.20gb     Device  0: (UUID: MIG-x)
  MIG 3g.40gb     Device  1: (UUID: MIG-y)
  MIG 2g.20gb     Device  2: (UUID: MIG-z)
"""


def device(service):
    assert (service["runtime"], "deploy" in service) == ("nvidia", False)
    return service["environment"]["NVIDIA_VISIBLE_DEVICES"]


def pods(found, *kinds):
    return [item["spec"].get("template", item) for (kind, _), item in found.items() if kind in kinds]


def servers(found):
    return [
        pod["spec"] for pod in pods(found, "Deployment") if pod["spec"]["containers"][0]["name"] == "triton"
    ]


def covers_once(config):
    """mig-parted's `assert` needs each GPU to match an entry, and fails on any entry that a GPU does not."""
    return sorted(index for entry in config for index in entry["devices"]) == list(range(16))


@pytest.mark.parametrize("target", TARGETS)
def test_the_committed_examples_are_current(tmp_path, target):
    source = tmp_path / "deploy/scenario.yaml"
    source.parent.mkdir()
    shutil.copy(ROOT / "deploy/scenario.yaml", source)
    out = source.with_name(target)
    flags = ["--gpu-type", "a100-80gb", "--target", target, "--out", str(out)]
    CliRunner().invoke(app, ["deploy", str(source), *flags], catch_exceptions=False)
    committed = {path.name: path.read_text() for path in (ROOT / "deploy" / target).iterdir()}
    assert {path.name: path.read_text() for path in out.iterdir()} == committed, "docs/deploy.md renews them"


def test_compose_accepts_seven_slices_each_with_its_own_device_and_loopback_port(deploy, compose_config):
    folder = deploy("7x1g.10gb", "compose", "--devices", "2", model=ODD_NAME)
    services, (endpoint,) = compose_config(folder), load_scenario(folder / "scenario.yaml").endpoints
    tritons = [services[f"triton-{index}-1g-10gb"] for index in range(7)]
    assert [device(service) for service in tritons] == [f"2:{index}" for index in range(7)]
    for service, server in zip(tritons, endpoint.behind, strict=True):
        flags = dict(arg.split("=") for arg in service["command"][1:])
        assert (f"{flags['--grpc-address']}:{flags['--grpc-port']}", 2) == (server.url, server.gpu)
        assert {flags[f"--{name}-address"] for name in ("grpc", "http", "metrics")} == {"127.0.0.1"}
        assert (service["network_mode"], service["user"], "ports" in service) == ("host", "1000", False)
        assert service["volumes"][0]["source"] == str(folder.with_name("model_repository"))
    staged = json.loads(services["stage-0"]["command"][-1].replace("$$", "$"))
    assert (staged["models"], endpoint.models) == ([ODD_NAME], (ODD_NAME,))
    assert services["router"]["volumes"][0]["source"] == str(folder / "router.conf")


def test_cpu_slices_are_pinned_from_the_top_and_the_router_gets_the_rest(deploy, compose_config, put_on_path):
    folder = deploy([{"slice": "2cpu", "servers": 2}, "1cpu"], "compose")

    def cores():
        return [service["cpuset"] for service in compose_config(folder).values() if "cpuset" in service]

    assert cores() == ["0-1", "0-1", "2-2"]
    put_on_path("getconf", "echo 8")
    subprocess.run("sh devices.sh > .env", shell=True, cwd=folder, check=True)
    assert cores() == ["0-4", "5-6", "5-6", "7-7"]
    put_on_path("getconf", "echo 2")
    failed = subprocess.run(["sh", "devices.sh"], cwd=folder, capture_output=True, text=True)
    assert (failed.returncode, "need 3 cores" in failed.stderr) == (1, True)


@pytest.mark.parametrize(
    ("layout", "names"),
    [
        ("gpu", ["router", "stage-0", "triton-0-gpu"]),
        ("2x1cpu", ["router", "stage-0", "stage-1", "triton-0-1cpu", "triton-1-1cpu"]),
        (
            {"slice": "7g", "servers": 2, "sharing": "mps", "mps_threads": 50},
            ["mps-gpu0-0", "router", "stage-0", "stage-1", "triton-0-7g-80gb", "triton-1-7g-80gb"],
        ),
    ],
)
def test_compose_accepts_each_way_of_sharing(deploy, compose_config, layout, names):
    assert sorted(compose_config(deploy(layout, "compose"))) == names


def test_unlike_slices_get_their_uuids_from_the_script_by_profile(deploy, compose_config, put_on_path):
    folder = deploy([TUNED, "2x2g"], "compose", "--devices", "1")
    put_on_path("nvidia-smi", f"cat <<EOF\n{LISTING}EOF")
    subprocess.run("sh devices.sh > .env", shell=True, cwd=folder, check=True)
    tritons = [service for name, service in compose_config(folder).items() if name.startswith("triton")]
    assert [device(service) for service in tritons] == ["MIG-y", "MIG-x", "MIG-z"]
    put_on_path("nvidia-smi", "echo 'GPU 1: NVIDIA A100-SXM4-80GB (UUID: GPU-b)'")
    failed = subprocess.run(["sh", "devices.sh"], cwd=folder, capture_output=True, text=True)
    assert (failed.returncode, "too few 3g.40gb" in failed.stderr) == (1, True)


@pytest.mark.parametrize("listed", ["1g.10gb", "1g.10gb+me"])
def test_the_script_finds_a_media_slice_under_either_name(deploy, put_on_path, listed):
    folder = deploy(["3g", "1g+me"], "compose")
    listing = LISTING.replace("GPU 1", f"  MIG {listed} Device 1: (UUID: MIG-me)\nGPU 1")
    put_on_path("nvidia-smi", f"cat <<EOF\n{listing}EOF")
    assert subprocess.check_output(["sh", "devices.sh"], cwd=folder, text=True).endswith("SLICE1=MIG-me\n")


@pytest.mark.slow
def test_the_staging_container_command_tunes_the_models(deploy, tmp_path):
    onnx_model(tmp_path / "models", "m")
    command = yaml.safe_load((deploy(TUNED, "compose") / "compose.yaml").read_text())["services"]["stage-0"][
        "command"
    ]
    argv = [sys.executable, *(f"{tmp_path}{arg}" if arg.startswith("/") else arg for arg in command[1:])]
    (tmp_path / "staged/triton-0-3g-40gb/old").mkdir(parents=True)
    subprocess.run(argv, check=True)
    (folder,) = tmp_path.glob("staged/*/*")
    config = read_config(folder / "config.pbtxt")
    assert (config.max_batch_size, config.instance_group[0].count) == (4, 2)
    assert (folder / "1/model.onnx").samefile(tmp_path / "models/m/1/model.onnx")


@pytest.mark.slow
class TestKubernetes:
    def test_the_strict_check_catches_what_a_cluster_would_refuse(self):
        for wrong in ({"name": "a", "imagee": "b"}, {"name": "a", "args": [1]}, {"image": "b"}):
            with pytest.raises((AssertionError, ValueError)):
                check_model(wrong, "V1Container", "container")

    def test_every_name_that_one_object_uses_is_defined_by_another(self, deploy):
        folder = deploy([TUNED, "2g", "1g+me"], "kubernetes", "--namespace", "bench", "--workers", "3")
        found = objects(folder)
        limits = [pod["containers"][0]["resources"]["limits"] for pod in servers(found)]
        assert limits == [{f"nvidia.com/mig-{name}": "1"} for name in ("3g.40gb", "2g.20gb", "1g.10gb.me")]
        for pod in (pod["spec"] for pod in pods(found, "Deployment", "Job", "Pod")):
            volumes = {volume["name"]: volume for volume in pod.get("volumes", [])}
            for container in pod["containers"] + pod.get("initContainers", []):
                assert set(container["resources"]["requests"]) == {"cpu", "memory"}
                assert not container["securityContext"]["allowPrivilegeEscalation"]
                assert pod["securityContext"]["runAsNonRoot"]
                assert {mount["name"] for mount in container.get("volumeMounts", [])} <= set(volumes)
            for claim in filter(None, (volume.get("persistentVolumeClaim") for volume in volumes.values())):
                assert ("PersistentVolumeClaim", claim["claimName"]) in found
        for service in (item["spec"] for (kind, _), item in found.items() if kind == "Service"):
            selected = service["selector"].items()
            chosen = [
                p for p in pods(found, "Deployment", "Job") if selected <= p["metadata"]["labels"].items()
            ]
            (offered,) = {
                frozenset(port["name"] for port in p["spec"]["containers"][0]["ports"]) for p in chosen
            }
            assert {port["targetPort"] for port in service["ports"]} <= offered
        assert (
            found["ConfigMap", "migload-scenario"]["data"]["scenario.yaml"]
            == (folder / "scenario.yaml").read_text()
        )
        assert all(
            ("Service", e.url.split(":")[0]) in found
            for e in load_scenario(folder / "scenario.yaml").endpoints
        )
        assert {item["metadata"].get("namespace") for item in found.values()} == {
            "bench",
            "gpu-operator",
            None,
        }
        configs = yaml.safe_load(found["ConfigMap", "migload-mig-config"]["data"]["config.yaml"])[
            "mig-configs"
        ]
        assert covers_once(
            configs[re.search(r"partition.sh .* 0 (.*)", (folder / "README.md").read_text())[1]]
        )
        master, workers = (found["Job", name]["spec"] for name in ("migload-master", "migload-workers"))
        assert (master["backoffLimit"], workers["parallelism"]) == (0, 3)
        assert "--expect-workers 3 " in master["template"]["spec"]["containers"][0]["command"][-1]

    def test_the_single_strategy_a_selector_and_an_existing_claim(self, deploy):
        flags = [
            "--mig-strategy",
            "single",
            "--node-selector",
            "example.com/pool=1",
            "--models-claim",
            "mine",
        ]
        found = objects(deploy("7x1g", "kubernetes", *flags))
        assert [item["spec"]["replicas"] for (kind, _), item in found.items() if kind == "Deployment"] == [
            7,
            2,
        ]
        for pod in servers(found):
            assert pod["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": "1"}
            assert pod["nodeSelector"] == {
                "example.com/pool": "1",
                "migload/fleet": "migload",
                "migload/node": "0",
            }
            assert pod["volumes"][0]["persistentVolumeClaim"]["claimName"] == "mine"
        assert [name for kind, name in found if kind == "PersistentVolumeClaim"] == ["migload-results"]

    def test_a_fleet_spreads_over_nodes_and_shares_its_models(self, deploy):
        found = objects(deploy({"gpus": [{"count": 10, "slices": "7g"}]}, "kubernetes"))
        assert [pod["nodeSelector"]["migload/node"] for pod in servers(found)] == ["0", "1"]
        assert [item["spec"]["replicas"] for (kind, _), item in found.items() if kind == "Deployment"][
            :2
        ] == [8, 2]
        assert found["PersistentVolumeClaim", "migload-models"]["spec"]["accessModes"] == ["ReadWriteMany"]


def test_the_readme_warns_copies_the_scenarios_files_and_is_valid_shell(deploy, tmp_path):
    workloads = [{"model": "m", "arrivals": {"trace": f"{ODD_NAME}.csv"}}]
    folder = deploy({"slices": "7g", "power_limit": "250W"}, "kubernetes", workloads=workloads)
    readme = (folder / "README.md").read_text()
    commands = re.findall(r"^ +\$ (.*)", readme, re.MULTILINE)
    subprocess.run(["sh", "-n"], input="\n".join(commands), text=True, check=True)
    there = load_scenario(folder / "scenario.yaml").workloads[0].arrivals.trace.file
    (copy,) = [command for command in commands if str(there) in command]
    assert shlex.split(copy)[-2:] == [f"../{ODD_NAME}.csv", f"migload-copy-results:{there}"]
    assert "drains a node" in readme
    assert "sudo nvidia-smi -i 0 -pm 1\nsudo nvidia-smi -i 0 --power-limit=250" in "\n".join(commands)
    assert all((folder / name).exists() for name in re.findall(r"-f (\S+)", " ".join(commands)))


def test_the_mig_parted_config_reads_back_as_the_same_layout(deploy):
    layout = {"gpus": [{"count": 2, "slices": "3g+2x2g"}, {"slices": "gpu"}]}
    folder = deploy(layout, "mig-parted", "--devices", "1,2,5")
    wishes, devices = read_parted(folder / "mig-parted.yaml", "migload-it-1", "a100-80gb")
    cut = ("3g.40gb", "2g.20gb", "2g.20gb")
    assert dict(zip(devices, (wish.slices for wish in wishes), strict=True)) == {1: cut, 2: cut, 5: ("gpu",)}
    assert load_scenario(folder / "scenario.yaml").devices == (1, 2, 5)
    configs = yaml.safe_load((folder / "mig-parted.yaml").read_text())["mig-configs"]
    *own, others = configs["migload-it-1-whole-host"]
    assert (own, others["mig-enabled"], covers_once([*own, others])) == (configs["migload-it-1"], False, True)


def test_an_image_of_ones_own_keeps_its_user_and_an_open_model_api_is_warned_of(deploy):
    server = {"image": "example.com/mine:1", "args": ["--model-control-mode", "explicit"]}
    folder = deploy("2cpu", "kubernetes", server=server)
    pod = next(yaml.safe_load_all((folder / "servers.yaml").read_text()))["spec"]["template"]["spec"]
    assert "runAsUser" not in pod["securityContext"]
    assert pod["containers"][0]["resources"] == {"requests": {"cpu": "2", "memory": "4Gi"}}
    assert all(text in (folder / "README.md").read_text() for text in ("may be root", "model-load API"))


@pytest.mark.parametrize(
    ("layout", "target", "flags", "message"),
    [
        ("2x4g", "compose", [], "does not fit"),
        ("2x1cpu", "mig-parted", [], "has CPU slices"),
        ({"gpus": [{"count": 9, "slices": "7g"}]}, "compose", [], "needs 2 hosts"),
        ("4g+3g", "kubernetes", ["--mig-strategy", "single"], "to be alike"),
        ({"slice": "7g", "servers": 2}, "kubernetes", [], "one container"),
        ("7g", "kubernetes", ["--namespace", "My Space"], "refuses --namespace"),
        ("7g", "kubernetes", ["--node-selector", "pool"], "not a label"),
        ("7g", "kubernetes", ["--server-memory", "512m"], "not a size"),
        ("7g", "kubernetes", ["--server-cpu", "0.0"], "not a number of cores"),
        ("7g", "compose", ["--devices", "GPU-abc"], "by index"),
    ],
)
def test_what_cannot_be_deployed_is_refused_and_nothing_is_written(
    deploy, tmp_path, layout, target, flags, message
):
    with pytest.raises(BadInput, match=message):
        deploy(layout, target, *flags)
    assert not (tmp_path / target).exists()


@pytest.mark.slow
def test_the_command_needs_no_gpu_or_models_and_overwrites_nothing(tmp_path):
    (tmp_path / "s.yaml").write_text(
        "workloads: [{model: m, rate: 1}]\nlayouts: {a: {type: a30, slices: 4x1g}}"
    )
    first, second = (
        migload("deploy", "s.yaml", "--target", "compose", "--out", "d", cwd=tmp_path) for _ in range(2)
    )
    assert (first.returncode, second.returncode) == (0, 2)
    assert (tmp_path / "d/compose.yaml").exists()
