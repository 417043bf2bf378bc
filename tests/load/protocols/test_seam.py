"""What holds for any protocol."""

import subprocess
import sys

import pytest

from migload.common.errors import BadInput
from migload.load.inputs.model_info import ModelInfo
from migload.load.inputs.payloads import PayloadPool
from migload.load.protocols.base import load_protocol
from migload.results.manifest import EndpointInfo
from migload.run import targets
from migload.scenario.files import build_scenario, scenario_content
from migload.scenario.protocols import PROTOCOLS


def scenario(*models, **keys):
    return build_scenario({"workloads": [{"model": model, "rate": 1} for model in models], **keys})


class Named:
    """A protocol and its client in one, which puts its name on all that it makes."""

    def __init__(self, name):
        self.name = name

    def open_client(self, url, access, authority):
        return self

    def choose_transport(self, flows, wanted):
        return f"{self.name} for {len(flows)}"

    def model(self, name, version):
        return ModelInfo(name, {}, {})

    def build_pool(self, workload, model, seed):
        return PayloadPool([self.name.encode()], [], [])

    def product(self):
        return None

    def version(self):
        return None

    close = package = version


@pytest.mark.parametrize("name", PROTOCOLS)
def test_each_registered_protocol_loads(name):
    assert load_protocol(name).label


def test_grpc_is_the_default_and_leaves_a_stored_scenario_as_it_was():
    named = scenario("m", endpoints=[{"url": "host", "protocol": "gRPC"}])
    assert named == scenario("m", endpoints=["host"])
    assert scenario_content(named)["endpoints"] == [{"url": "host:8001"}]


def test_an_unknown_protocol_is_refused():
    with pytest.raises(BadInput, match=r"protocol: 'grcp' is not an option. Did you mean 'grpc'"):
        scenario("m", endpoints=[{"url": "host", "protocol": "grcp"}])


def test_a_scenario_may_mix_protocols_but_a_workload_may_not(monkeypatch):
    monkeypatch.setattr(targets, "load_protocol", Named)
    for name in ("one", "two"):
        monkeypatch.setitem(PROTOCOLS, name, PROTOCOLS["grpc"])
    one = EndpointInfo(name="1", protocol="one", models=["a", "b"])
    two = EndpointInfo(name="2", protocol="two", models=["c"])
    mixed = scenario("a", "b", "c")
    with targets.Targets(mixed, [one, two]) as found:
        job = found.job(mixed, 1)
    assert [(f.protocol, f.payloads) for f in job.flows] == [("one", [b"one"])] * 2 + [("two", [b"two"])]
    assert job.transports == {"one": "one for 2", "two": "two for 1"}
    two.models.append("a")
    with pytest.raises(BadInput, match="'a' is served over one and two"):
        targets.Targets(mixed, [one, two])


def test_an_engine_on_the_direct_transport_loads_neither_grpcio_nor_protobuf():
    code = "import sys, migload.load.engine.loop, migload.load.protocols.grpc.protocol; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert {"hpack", "grpc", "google.protobuf"} & set(loaded.split()) == {"hpack"}
