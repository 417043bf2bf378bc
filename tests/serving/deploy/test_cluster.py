"""The manifests before a real kube-apiserver with etcd, on loopback. `make test-cluster` runs this."""

import json
import os
import secrets
import shutil
import ssl
import subprocess
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import pytest
import urllib3
import yaml

from migload.common.processes import Child, free_port
from support.commands import ROOT, wait_until
from support.manifests import TWO_MODELS, commands, gpu

pytestmark = pytest.mark.slow

TUNED = {"slice": "3g", "max_batch": 4, "instances": 2}
RESTRICTED = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}


class Cluster:
    def __init__(self, url, token, authority):
        self._url, self._authority, self._headers = url, authority, {"Authorization": f"Bearer {token}"}
        self.config = authority.with_name("kubeconfig")
        entries = {
            "clusters": [{"name": "c", "cluster": {"server": url, "certificate-authority": str(authority)}}],
            "users": [{"name": "u", "user": {"token": token}}],
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
        }
        self.config.write_text(
            json.dumps({"apiVersion": "v1", "kind": "Config", "current-context": "c"} | entries)
        )

    def shell(self, command, folder=None, **keys):
        env = os.environ | {
            "KUBECONFIG": str(self.config),
            "KUBECACHEDIR": str(self.config.with_name("cache")),
        }
        done = subprocess.run(
            command, shell=True, cwd=folder, env=env, capture_output=True, text=True, **keys
        )
        assert done.returncode == 0, done.stderr[-2000:]
        return done.stdout

    def create(self, *items):
        self.shell(
            "kubectl create -f -", input=json.dumps({"apiVersion": "v1", "kind": "List", "items": items})
        )

    def listed(self, path):
        return self.request("GET", path).json()["items"]

    def request(self, method, path, body=None):
        with urllib3.PoolManager(ca_certs=str(self._authority), headers=self._headers, retries=False) as pool:
            return pool.request(method, self._url + path, json=body, timeout=30)

    def is_ready(self):
        try:
            return self.request("GET", "/readyz").status == 200
        except (urllib3.exceptions.HTTPError, ssl.SSLError):
            return False

    def objections(self, item, *, keep=False):
        """What the server refuses in `item`, or warns of. Pods are held to the strictest standard."""
        if item["kind"] == "Namespace":
            item, keep = item | {"metadata": item["metadata"] | {"labels": RESTRICTED}}, True
        scope = f"/namespaces/{name}" if (name := item["metadata"].get("namespace")) else ""
        query = "fieldValidation=Strict" + "&dryRun=All" * (not keep)
        group = "/api/v1" if item["apiVersion"] == "v1" else f"/apis/{item['apiVersion']}"
        path = f"{group}{scope}/{item['kind'].lower()}s?{query}"
        answer = self.request("POST", path, item)
        accepted = answer.status == 201 or (keep and answer.status == 409)
        return answer.headers.getlist("Warning") + ([] if accepted else [answer.json()["message"]])


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    for program in ("etcd", "kube-apiserver", "kubectl", "openssl"):
        if not shutil.which(program):
            pytest.skip(f"{program} is not on the PATH: run `make test-cluster`")
    folder, token = tmp_path_factory.mktemp("cluster"), secrets.token_hex()
    (folder / "tokens").write_text(f"{token},test,1,system:masters\n")
    subprocess.run(["openssl", "genrsa", "-out", folder / "key"], check=True, capture_output=True)
    store, peers, port = f"http://127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}", free_port()
    etcd = [
        *("etcd", f"--data-dir={folder}/etcd", f"--listen-client-urls={store}"),
        *(f"--advertise-client-urls={store}", f"--listen-peer-urls={peers}"),
        *(f"--initial-advertise-peer-urls={peers}", f"--initial-cluster=default={peers}"),
    ]
    server = [
        *("kube-apiserver", f"--etcd-servers={store}", "--bind-address=127.0.0.1", f"--secure-port={port}"),
        *("--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none", f"--cert-dir={folder}"),
        *(f"--token-auth-file={folder}/tokens", "--authorization-mode=RBAC"),
        *(f"--service-account-key-file={folder}/key", f"--service-account-signing-key-file={folder}/key"),
        *("--service-account-issuer=test", "--service-cluster-ip-range=10.0.0.0/16"),
        # No controller runs here to make each namespace's default account, or to find a node ready.
        "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition",
    ]
    with ExitStack() as stack:
        logs = {argv[0]: folder / f"{argv[0]}.log" for argv in (etcd, server)}
        children = [stack.enter_context(Child(argv, log=logs[argv[0]])) for argv in (etcd, server)]
        cluster = Cluster(f"https://127.0.0.1:{port}", token, folder / "apiserver.crt")
        wait_until(lambda: any(child.poll() is not None for child in children) or cluster.is_ready())
        assert cluster.is_ready(), [log.read_text()[-1500:] for log in logs.values()]
        for name in ("gpu-operator", "nvidia-gpu-operator"):
            assert (
                cluster.objections({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}})
                == []
            )
        yield cluster


@pytest.fixture(scope="module")
def keda(cluster):
    if not (folder := os.environ.get("MIGLOAD_CRDS")):
        pytest.skip("MIGLOAD_CRDS does not name a folder with KEDA's CRDs")
    cluster.shell("kubectl apply --server-side -f .", Path(folder))
    cluster.shell("kubectl wait --for=condition=Established crd/scaledobjects.keda.sh")


@pytest.fixture
def scheduling(cluster, tmp_path):
    """The real controllers make pods, and the real scheduler places them. No kubelet starts them."""
    shared = [f"--kubeconfig={cluster.config}", "--secure-port=0", "--leader-elect=false"]
    controllers = "--controllers=deployment,replicaset,resource-claim-controller,garbagecollector"
    with (
        Child(["kube-scheduler", *shared], log=tmp_path / "scheduler.log"),
        Child(["kube-controller-manager", *shared, controllers], log=tmp_path / "controllers.log"),
    ):
        yield
    cluster.shell("kubectl delete node,resourceslice,deviceclass --all")
    cluster.shell("kubectl delete deployment,replicaset,pod --all --all-namespaces --force --wait=false")


def manifests(folder):
    """The namespace comes first."""
    paths = set(folder.glob("*.yaml")) - {folder / "scenario.yaml"}
    items = [item for path in sorted(paths) for item in yaml.safe_load_all(path.read_text())]
    return sorted(items, key=lambda item: item["kind"] != "Namespace")


def objections(cluster, folder):
    items = manifests(folder)
    assert len(items) > 8
    return [f"{i['kind']} {i['metadata']['name']}: {said}" for i in items for said in cluster.objections(i)]


def test_the_committed_example_is_accepted(cluster):
    assert objections(cluster, ROOT / "deploy/kubernetes") == []


@pytest.mark.parametrize(
    ("layout", "flags", "model"),
    [
        ([TUNED, "2g", "1g+me"], ["--namespace", "bench", "--workers", "3"], "a $HOME $(id) 'b'"),
        ("7x1g", ["--mig-strategy", "single", "--node-selector", "a.b/c=1", "--models-claim", "mine"], "m"),
        (
            {"gpus": [{"count": 10, "slices": "7g"}]},
            ["--server-cpu", "500m", "--server-memory", "8G"],
            "模型",
        ),
        ("gpu", [], "m"),
        ("2x2cpu", [], "Very_" * 20),
        ("4g+3g", ["--no-router"], "m"),
        ("3g+2x2g", ["--openshift", "--dra"], "m"),
        ("gpu", ["--dra"], "m"),
        ({"gpus": [gpu(0, m=3), gpu(0, "3g", m=2)], "survive": "gpu"}, ["--dra"], "m"),
        ({"gpus": [gpu(0, m=7), gpu(3, m=7)], "survive": "node"}, ["--managed", "gke"], "m"),
        ("4g+3g", ["--managed", "eks", "--dra"], "m"),
        ("3x2g", ["--managed", "aks"], "m"),
    ],
)
def test_every_kind_of_deployment_is_accepted(cluster, deploy, layout, flags, model):
    assert objections(cluster, deploy(layout, "kubernetes", *flags, model=model)) == []


@pytest.mark.parametrize(
    ("change", "objection"),
    [
        ({"imagee": "a"}, "unknown field"),
        ({"name": "Triton"}, "RFC 1123"),
        ({"resources": {"requests": {"nvidia.com/gpu": "1"}}}, "Limit must be set"),
        ({"securityContext": {}}, "restricted"),
    ],
)
def test_a_wrong_manifest_is_caught(cluster, deploy, change, objection):
    items = manifests(deploy("7g", "kubernetes"))
    (deployment,) = [item for item in items if item["kind"] == "Deployment"]
    deployment["spec"]["template"]["spec"]["containers"][0] |= change
    assert cluster.objections(items[0]) == []
    assert objection in " ".join(cluster.objections(deployment))


def test_kedas_objects_are_accepted_and_a_wrong_one_is_not(cluster, keda, planned, deploy_plan):
    folder = deploy_plan(planned, "--autoscale", "--dra")
    assert objections(cluster, folder) == []
    scaled = next(item for item in manifests(folder) if item["kind"] == "ScaledObject")
    scaled["spec"]["triggers"][0]["metadata"]["threshold"] = 1
    assert "must be of type string" in " ".join(cluster.objections(scaled))


def start_servers(cluster, folder):
    cluster.shell("kubectl apply -f storage.yaml", folder)
    cluster.shell(next(command for command in commands(folder) if "servers.yaml --prune" in command), folder)


def test_kubectl_applies_3000_gpus_of_seven_slices(cluster, deploy):
    gpus = [gpu(node, a=4, b=3) | {"count": 8} for node in range(375)]
    folder = deploy({"gpus": gpus, "survive": "node"}, "kubernetes", "--namespace", "large", **TWO_MODELS)
    start_servers(cluster, folder)
    cluster.shell("kubectl apply -f gpu-operator.yaml -f load.yaml", folder)
    made = cluster.listed(
        "/apis/apps/v1/namespaces/large/deployments?labelSelector=app.kubernetes.io/component=server"
    )
    assert sum(item["spec"]["replicas"] for item in made) == 21_000
    cluster.request("DELETE", "/apis/apps/v1/namespaces/large/deployments")


def node(name, labels, slices):
    room = {"cpu": "200", "memory": "2Ti", "pods": "110"} | slices
    metadata = {"name": name, "labels": labels | {"kubernetes.io/hostname": name}}
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": metadata,
        "status": {"allocatable": room, "capacity": room},
    }


def placed(cluster, namespace, count, component="server"):
    """The pods, once there are that many and each has a node."""
    path = f"/api/v1/namespaces/{namespace}/pods?labelSelector=app.kubernetes.io/component={component}"

    def pods():
        return [pod for pod in cluster.listed(path) if "deletionTimestamp" not in pod["metadata"]]

    wait_until(lambda: ["nodeName" in pod["spec"] for pod in pods()] == [True] * count)
    return pods()


def census(pods, label="migload/serves"):
    return Counter((pod["spec"]["nodeName"], pod["metadata"]["labels"][label]) for pod in pods)


def test_pods_land_on_their_planned_nodes_and_a_later_plan_leaves_the_unchanged_ones(
    cluster, scheduling, deploy
):
    room = {"nvidia.com/mig-1g.10gb": "7", "nvidia.com/mig-3g.40gb": "2"}
    cluster.create(
        *(node(f"n{n}", {"migload/fleet": "pinned", "migload/node": str(n)}, room) for n in range(3))
    )
    kept, flags = [gpu(0, a=5, b=2), gpu(2, a=2, b=5)], ("kubernetes", "--namespace", "pinned")
    start_servers(cluster, deploy({"gpus": [*kept, gpu(1, a=7)], "survive": "node"}, *flags, **TWO_MODELS))
    first = placed(cluster, "pinned", 21)
    expected = {("n0", "model-a"): 5, ("n0", "model-b"): 2, ("n2", "model-a"): 2, ("n2", "model-b"): 5}
    assert census(first) == expected | {("n1", "model-a"): 7}
    assert set(census(placed(cluster, "pinned", 4, "router"), "app.kubernetes.io/name").values()) == {1}

    later = deploy({"gpus": [gpu(1, "3g", b=2), *kept], "survive": "node"}, *flags, out="later", **TWO_MODELS)
    start_servers(cluster, later)
    second = placed(cluster, "pinned", 16)
    assert census(second) == expected | {("n1", "model-b"): 2}
    before, after = (
        {p["metadata"]["uid"] for p in pods if p["spec"]["nodeName"] != "n1"} for pods in (first, second)
    )
    assert before == after


def test_a_node_pool_holds_no_more_of_a_model_on_a_node_than_the_plan(cluster, scheduling, deploy):
    gpus = [gpu(0, a=4, b=3), gpu(1, a=3, b=4), gpu(2, a=4, b=3)]
    folder = deploy(
        {"gpus": gpus, "survive": "node"},
        "kubernetes",
        "--managed",
        "gke",
        "--namespace",
        "pool",
        **TWO_MODELS,
    )
    key, value = next(command for command in commands(folder) if "gcloud" in command).split()[-1].split("=")
    cluster.create(node("p0", {key: value}, {"nvidia.com/gpu": "21"}))
    start_servers(cluster, folder)
    wait_until(
        lambda: sum("nodeName" in p["spec"] for p in cluster.listed("/api/v1/namespaces/pool/pods")) == 10
    )
    cluster.create(*(node(name, {key: value}, {"nvidia.com/gpu": "7"}) for name in ("p1", "p2")))
    assert max(census(placed(cluster, "pool", 21)).values()) == 4


def test_claims_keep_each_gpus_servers_together(cluster, scheduling, deploy):
    devices = [
        {
            "name": f"gpu-{parent}-{number}",
            "attributes": {"profile": {"string": "1g.10gb"}, "parentUUID": {"string": f"GPU-{parent}"}},
        }
        for number in range(7)
        for parent in range(3)
    ]
    pool = {"name": "d0", "generation": 1, "resourceSliceCount": 1}
    spec = {"driver": "gpu.nvidia.com", "nodeName": "d0", "pool": pool, "devices": devices}
    api = {"apiVersion": "resource.k8s.io/v1"}
    cluster.create(
        node("d0", {"migload/fleet": "claims", "migload/node": "0"}, {}),
        api | {"kind": "DeviceClass", "metadata": {"name": "mig.nvidia.com"}, "spec": {}},
        api | {"kind": "ResourceSlice", "metadata": {"name": "d0"}, "spec": spec},
    )
    layout = {"gpus": [gpu(0, a=2), gpu(0, a=2, b=5), gpu(0, a=2, b=5)], "survive": "gpu"}
    start_servers(cluster, deploy(layout, "kubernetes", "--dra", "--namespace", "claims", **TWO_MODELS))
    pods, given = placed(cluster, "claims", 16), {}
    for claim in cluster.listed("/apis/resource.k8s.io/v1/namespaces/claims/resourceclaims"):
        for result in claim["status"]["allocation"]["devices"]["results"]:
            given[claim["metadata"]["name"], result["request"]] = result["device"]
    held = {
        given[
            pod["spec"]["resourceClaims"][0]["resourceClaimName"],
            pod["spec"]["containers"][0]["resources"]["claims"][0]["request"],
        ]: pod["metadata"]["labels"]["migload/serves"]
        for pod in pods
    }
    on_gpus = Counter(device[:5] for device, model in held.items() if model == "model-a")
    assert (len(held), on_gpus) == (16, {"gpu-0": 2, "gpu-1": 2, "gpu-2": 2})
