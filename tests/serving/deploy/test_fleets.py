"""What a plan promises, in its deployment: slices, addresses, losses, node pools and scaling."""

import json
import random
import re
import subprocess

import numpy as np
import pytest
import yaml

from migload.common.errors import BadInput
from migload.scenario.files import load_scenario
from migload.serving.deploy.scaling import Ladder, Rung
from support.manifests import IMAGE, TWO_MODELS, commands, documents, gpu, objects

DOUBLED = {"type": "h100-80gb", "slices": "4x1g.20gb"}


def readme(folder):
    return (folder / "README.md").read_text()


def pods(folder):
    found = documents(folder / "servers.yaml", "Deployment")
    return {name: item["spec"] for name, item in found.items() if not name.startswith("router")}


def test_a_1g_of_double_memory_gets_all_its_sms_or_is_refused(deploy):
    refill = "sudo nvidia-smi mig -i 0 -dci && sudo nvidia-smi mig -i 0 -cci"
    steps = commands(deploy(DOUBLED, "mig-parted"))
    assert steps[1:4] == [
        "sudo nvidia-smi -i 0 -mig 1",
        "sudo nvidia-mig-parted apply --skip-reset -f mig-parted.yaml -c migload-it-1",
        refill,
    ]
    assert refill not in commands(deploy("4x1g.20gb", "mig-parted", out="a100"))
    assert "gpu-partition-size=1g.20gb" in readme(
        deploy(DOUBLED, "kubernetes", "--managed", "gke", out="gke")
    )
    for flags in ([], ["--dra"], ["--managed", "eks"]):
        with pytest.raises(BadInput, match="only the SMs of a plain 1g"):
            deploy(DOUBLED, "kubernetes", *flags)


def test_a_later_plan_changes_only_the_labels_and_servers_of_its_changed_nodes(deploy):
    def written(name, *gpus, weight):
        for entry in (entry for group in gpus for entry in group["slices"]):
            entry["weight"] = weight
        folder = deploy({"gpus": gpus}, "kubernetes", out=name, workloads=TWO_MODELS["workloads"])
        return dict(re.findall(r"partition.sh \S+ (\d) (.*)", readme(folder))), pods(folder)

    labels, servers = written("first", gpu(0, a=7), gpu(4, a=3, b=4), weight=10)
    later_labels, later = written("later", gpu(0, "3g", b=2), gpu(4, b=4, a=3), gpu(5, a=1), weight=12.5)
    assert (labels["0"] == later_labels["0"], labels["4"] == later_labels["4"]) == (False, True)
    kept = [name for name in servers if name.endswith("-n4")]
    assert len(kept) == 2 and [servers[name] for name in kept] == [later[name] for name in kept]


@pytest.mark.parametrize("target", ["compose", "kubernetes"])
def test_addresses_follow_from_names_alone(deploy, target):
    workloads = [{"name": name, "model": "A.b", "rate": 1} for name in "xy"] + [{"model": "a-b", "rate": 1}]
    other = {"slice": "2g", "models": "a-b"}
    layouts = [
        [{"slice": "3g", "models": "A.b"}, other],
        [other | {"count": 2}, {"slice": "1g", "count": 3, "models": "A.b"}],
        [{"slice": "1g", "workloads": "y"}, other, {"slice": "1g", "count": 2, "workloads": "x"}],
    ]
    folders = [deploy(layout, target, out=f"d{n}", workloads=workloads) for n, layout in enumerate(layouts)]
    first, *others = (dict(re.findall(r'^    "(.*)": (.*)', readme(f), re.MULTILINE)) for f in folders)
    assert others == [first, first] and len(set(first.values())) == 4


def test_budgets_let_one_node_go_or_one_gpu(deploy):
    gpus = [gpu(0, a=5, b=2), gpu(0, a=4, b=3), gpu(1, a=7)]
    for survive, most in (("node", [9, 5]), ("gpu", [7, 3])):
        folder = deploy({"gpus": gpus, "survive": survive}, "kubernetes", out=survive, **TWO_MODELS)
        budgets = documents(folder / "servers.yaml", "PodDisruptionBudget")
        assert [budgets[f"model-{name}"]["spec"]["maxUnavailable"] for name in "ab"] == most


def test_the_device_plugins_worst_case_is_told_and_claims_rule_it_out(deploy):
    layout = {"gpus": [gpu(0, a=2, b=5)] * 4, "survive": "gpu"}
    told = readme(deploy(layout, "kubernetes", **TWO_MODELS))
    assert "loss of 25% of the capacity of 'a', and Kubernetes may put 87% on one GPU" in told
    assert "may put" not in readme(deploy(layout, "kubernetes", "--dra", out="dra", **TWO_MODELS))
    whole = {"gpus": [gpu(0, a=7), gpu(0, b=7)] * 2, "survive": "gpu"}
    assert "may put" not in readme(deploy(whole, "kubernetes", out="whole", **TWO_MODELS))


def test_routers_grow_with_the_traffic_and_outlast_a_node(deploy):
    layout = {"gpus": [gpu(node, m=7) for node in range(3)], "survive": "node"}
    folder = deploy(layout, "kubernetes", workloads=[{"model": "m", "rate": 49_000}])
    spec = documents(folder / "servers.yaml", "Deployment")["router-model-m"]["spec"]
    limit = spec["template"]["spec"]["topologySpreadConstraints"][1]
    assert (spec["replicas"], limit["maxSkew"], limit["whenUnsatisfiable"]) == (15, 5, "DoNotSchedule")


def test_sessions_are_not_routed_request_by_request(deploy):
    chat = {"workloads": [{"model": "m", "rate": 1, "turns": 3}], "models": {"m": IMAGE}}
    folder = deploy("2x3g", "kubernetes", **chat)
    hosts = [re.search("//(.*):", e.url)[1] for e in load_scenario(folder / "scenario.yaml").endpoints]
    assert set(hosts) == set(pods(folder)) == set(documents(folder / "servers.yaml", "Service")) - {"model-m"}
    assert len(hosts) == 2


def test_openshift_has_its_own_names_and_chooses_the_user_ids(deploy):
    folder = deploy("2x3g", "kubernetes", "--openshift")
    assert not re.search("runAsUser|fsGroup", "".join(path.read_text() for path in folder.glob("*.yaml")))
    assert (
        objects(folder)["ConfigMap", "migload-mig-config"]["metadata"]["namespace"] == "nvidia-gpu-operator"
    )
    assert "clusterpolicies.nvidia.com/gpu-cluster-policy " in readme(folder)


def test_claims_replace_the_device_plugins_resources(deploy):
    found = objects(folder := deploy("3g+2x2g", "kubernetes", "--dra"))
    for spec, name in zip(pods(folder).values(), ("3g.40gb", "2g.20gb"), strict=True):
        pod = spec["template"]["spec"]
        template = found["ResourceClaimTemplate", pod["resourceClaims"][0]["resourceClaimTemplateName"]]
        assert f"profile == '{name}'" in str(template["spec"]["spec"]["devices"]["requests"][0]).replace(
            "\\", ""
        )
        assert set(pod["containers"][0]["resources"]) == {"requests", "claims"}


@pytest.mark.parametrize(
    ("cloud", "words", "resource"),
    [
        (
            "gke",
            "a2-ultragpu-8g --num-nodes 2 .*type=nvidia-a100-80gb,count=8,gpu-partition-size=2g.20gb",
            "gpu",
        ),
        ("eks", "--node-type p4de.24xlarge --nodes 2 ", "mig-2g.20gb"),
        ("aks", "Standard_ND96amsr_A100_v4 --node-count 2 .* --gpu-instance-profile MIG2g", "mig-2g.20gb"),
    ],
)
def test_a_managed_cluster_gets_a_pool_that_its_servers_select(deploy, cloud, words, resource):
    folder = deploy(
        {"gpus": [{"count": 15, "slices": "3x2g"}, {"slices": "2g"}]}, "kubernetes", "--managed", cloud
    )
    (command,) = [command for command in commands(folder) if re.search(words, command)]
    (spec,) = pods(folder).values()
    pod = spec["template"]["spec"]
    assert f"migload/pool={pod['nodeSelector']['migload/pool']}" in command
    assert (spec["replicas"], pod["containers"][0]["resources"]["limits"]) == (
        46,
        {f"nvidia.com/{resource}": "1"},
    )
    if cloud == "eks":
        configs = yaml.safe_load(objects(folder)["ConfigMap", "migload-mig-config"]["data"]["config.yaml"])
        (entry,) = configs["mig-configs"][re.search("mig.config=(.*)", command)[1]]
        assert entry == {"devices": "all", "mig-enabled": True, "mig-devices": {"2g.20gb": 3}}


@pytest.mark.parametrize(
    ("layout", "flags", "message"),
    [
        ("4g+3g", "--managed gke", "one size. Plan with --uniform"),
        ({"gpus": [{"slices": "7g"}, {"slices": "2x3g"}]}, "--managed eks", "differ. Plan with --uniform"),
        ("4x1g.20gb", "--managed aks", "no pool of 1g.20gb"),
        ({"type": "a30", "slices": "4g"}, "--managed gke", "no GKE machine with the GPU a30"),
        ({"type": "h100-nvl", "count": 3, "slices": "7g"}, "--managed aks", "--gpus-per-node 2"),
        ({"slices": "7g", "power_limit": "250W"}, "--managed eks", "cannot keep a power limit"),
        ("7g", "--managed gke --dra", "Remove --dra"),
        ("2cpu", "--managed gke", "has CPU slices"),
        ("2cpu", "--dra", "has CPU slices"),
        ("7g", "--managed gke --openshift", "Give one"),
        ("2x3g", "--autoscale", "Run `migload plan`"),
        ("2x3g", "--autoscale --no-router", "Remove --no-router"),
        ("2x3g", "--autoscale --prometheus http://a:b@c", "no password"),
        ({"gpus": [gpu(0, m=1)] * 2}, "--devices 3", "Give --devices as many"),
    ],
)
def test_what_a_cluster_cannot_hold_is_refused(deploy, tmp_path, layout, flags, message):
    with pytest.raises(BadInput, match=message):
        deploy(layout, "kubernetes", *flags.split())
    assert not (tmp_path / "kubernetes").exists()


@pytest.mark.slow
def test_replicas_scale_from_the_plans_capacity_and_outlast_its_loss(planned, deploy_plan):
    folder = deploy_plan(planned, "--autoscale", "--dra", "--start-time", "5m")
    plan, servers = json.loads((planned / "plan.json").read_text()), pods(folder)
    scaled = [item["spec"] for item in documents(folder / "autoscale.yaml", "ScaledObject").values()]
    assert {s["scaleTargetRef"]["name"]: s["maxReplicaCount"] for s in scaled} == {
        name: spec["replicas"] for name, spec in servers.items()
    }
    for model, size in plan["models"].items():
        own = [
            (s, s["triggers"][0]["metadata"]) for s in scaled if f"-{model}-" in s["scaleTargetRef"]["name"]
        ]
        most, fewest = (
            sum(s[key] * float(t["threshold"]) for s, t in own)
            for key in ("maxReplicaCount", "minReplicaCount")
        )
        lost = max(sum(s["capacity_rps"] for s in g["slices"] if s["model"] == model) for g in plan["gpus"])
        assert most == pytest.approx(size["capacity_rps"], rel=1e-3) and fewest > lost
        counter = re.search(r'\{(\w+)="([^"]*)"\}\[120s\] offset 375s', own[0][1]["query"])
        router = documents(folder / "servers.yaml", "Deployment")[f"router-model-{model}"]
        assert f"const-label={counter[1]}={counter[2]}'" in str(router)


def test_whatever_the_load_the_replicas_hold_it_after_any_nodes_loss():
    rng = random.Random(0)
    for _ in range(200):
        rungs = [Rung(rng.uniform(1, 500), rng.randint(1, 56)) for _ in range(rng.randint(2, 9))]
        held = np.prod(rungs, axis=1)
        ladder, rate = Ladder(rungs, held.max()), rng.uniform(0, held.sum() - held.max())
        running = ladder.replicas(rate, rng.uniform(0, 2 * rate))
        capacities = running * [rung.capacity_rps for rung in rungs]
        assert capacities.sum() - capacities.max() >= rate and all(running >= ladder.fewest)


def test_the_script_drains_only_for_a_new_cut_and_stops_only_that_gpus_pods(deploy, put_on_path, tmp_path):
    folder = deploy("7g", "kubernetes")
    answers = """case "$*" in
      *jsonpath*config}*) echo old ;; *app=nvidia-mig-manager*) echo pod/manager ;; *query-gpu*) echo GPU-b ;;
      *component=server*) echo pod/a pod/b pod/mute ;; *"exec pod/a"*) echo GPU-a ;;
      *"exec pod/b"*) echo GPU-b ;; *"exec pod/mute"*) exit 1 ;; *) echo "$*" ;; esac"""
    put_on_path("kubectl", answers)

    def run(*words):
        return subprocess.check_output(["sh", "partition.sh", "n", "3", *words], cwd=folder, text=True)

    assert re.search(r"(?s)^drain n .*mig.config=new .*\nwait .*migload/node=3\nuncordon", run("new"))
    assert re.search(r"^cordon n\n-n migload delete pod/b pod/mute\nlabel ", run("new", "1"))
    assert run("old").startswith("wait ")
