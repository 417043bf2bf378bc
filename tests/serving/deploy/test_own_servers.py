"""Deployments of models that come with their own image."""

import re

import pytest

from migload.common.errors import BadInput
from migload.common.processes import Child, free_port, is_listening
from migload.scenario.files import load_scenario
from support.commands import wait_until
from support.engines import drive
from support.manifests import objects
from support.nginx import NGINX
from support.token_server import token_server

VLLM = {
    "image": "vllm/vllm-openai:v0.11.0",
    "command": [
        "vllm",
        "serve",
        "$HOME/it",
        "--served-model-name",
        "{model}",
        "--host",
        "{host}",
        "--port",
        "{port}",
    ],
    "env": {"HF_TOKEN": "${OUR_TOKEN}", "KEY_TEXT": "Bearer ${OUR_TOKEN}", "NOTE": "5$"},
    "mounts": ["cache:/root/.cache"],
}


def test_compose_runs_the_image_on_each_slice(deploy, compose_config, monkeypatch, tmp_path):
    monkeypatch.setenv("OUR_TOKEN", "s3cret")
    folder = deploy("2x3g", "compose", model="chat", models={"chat": VLLM})
    services = compose_config(folder)
    assert set(services) == {"server-0-3g-40gb", "server-1-3g-40gb", "router"}
    second = services["server-1-3g-40gb"]
    words = ["$$HOME/it", "--served-model-name", "chat", "--host", "127.0.0.1", "--port", "8010"]
    assert (second["image"], second["entrypoint"][2:]) == (VLLM["image"], words)
    given = {
        "NVIDIA_VISIBLE_DEVICES": "0:1",
        "HF_TOKEN": "s3cret",
        "KEY_TEXT": "Bearer s3cret",
        "NOTE": "5$$",
    }
    assert second["environment"] == given
    assert second["volumes"][0]["source"] == str(tmp_path / "cache")
    assert second["healthcheck"]["test"][-1] == "http://127.0.0.1:8010/health"
    assert not any("s3cret" in path.read_text() for path in folder.iterdir())
    (endpoint,) = load_scenario(folder / "scenario.yaml").endpoints
    assert (endpoint.protocol, endpoint.url) == ("openai", "http://127.0.0.1:29508/v1")
    assert [server.url for server in endpoint.behind] == ["127.0.0.1:8000", "127.0.0.1:8010"]


def test_kubernetes_mixes_an_image_with_triton(deploy):
    layout = [{"slice": "2g", "count": 2, "models": "chat"}, {"slice": "3g", "models": "m"}]
    workloads = [{"model": "chat", "rate": 1}, {"model": "m", "rate": 1}]
    folder = deploy(layout, "kubernetes", models={"chat": VLLM}, workloads=workloads)
    found = objects(folder)
    (name,) = [name for kind, name in found if kind == "Deployment" and name.startswith("server-chat-2g")]
    (container,) = found["Deployment", name]["spec"]["template"]["spec"]["containers"]
    assert container["command"][-4:] == ["--host", "0.0.0.0", "--port", "8000"]
    assert container["resources"]["limits"] == {"nvidia.com/mig-2g.20gb": "1"}
    assert container["startupProbe"]["httpGet"] == {"path": "/health", "port": "http"}
    env = {variable.pop("name"): variable for variable in container["env"]}
    assert env["HF_TOKEN"]["valueFrom"]["secretKeyRef"] == {"name": "migload-secrets", "key": "OUR_TOKEN"}
    assert env["KEY_TEXT"]["value"] == "Bearer $(MIGLOAD_SECRET_OUR_TOKEN)"
    assert [port["port"] for port in found["Service", "model-chat"]["spec"]["ports"]] == [8000]
    urls = [endpoint.url for endpoint in load_scenario(folder / "scenario.yaml").endpoints]
    assert urls == ["http://model-chat:8000/v1", "model-m:8001"]
    assert '--from-literal=OUR_TOKEN="$OUR_TOKEN"' in (folder / "README.md").read_text()


@pytest.mark.parametrize(
    ("target", "server", "message"),
    [
        ("compose", {"command": ["llama-server", "--port", "{port}"]}, "Give it an 'image'"),
        ("kubernetes", {"image": "i", "command": ["x", "--port", "{port}"]}, "must listen on every address"),
    ],
)
def test_what_cannot_be_deployed_is_refused(deploy, target, server, message):
    with pytest.raises(BadInput, match=message):
        deploy("7g", target, models={"m": server})


@pytest.mark.slow
@pytest.mark.skipif(not NGINX, reason="nginx is not installed")
def test_the_router_passes_tokens_on_as_they_come_and_keeps_the_weights(deploy, tmp_path):
    layout = [{"slice": "4g", "weight": 3}, {"slice": "3g", "weight": 1}]
    config = (deploy(layout, "compose", model="plain", models={"plain": VLLM}) / "router.conf").read_text()
    with token_server() as large, token_server() as small:
        ports = {"8000": large, "8010": small}
        ports = {port: re.search(r":(\d+)", server.url)[1] for port, server in ports.items()}
        ports |= {"31108": str(front := free_port()), "8009": str(free_port())}
        (tmp_path / "nginx.conf").write_text(re.sub(r"(?<=1:)\d+", lambda port: ports[port[0]], config))
        with Child([NGINX, "-p", str(tmp_path), "-e", "stderr", "-c", "nginx.conf"], log=tmp_path / "log"):
            wait_until(lambda: is_listening("127.0.0.1", front))
            workload = {"model": "plain", "rate": 50, "arrivals": "constant", "output_tokens": 5}
            result = drive(f"http://127.0.0.1:{front}/v1", workload | {"body": {"tpot_ms": 100}}).result
        assert (result.ok, len(large.take()), len(small.take())) == (20, 15, 5)
    assert result.tpot_ms.p50 > 20
