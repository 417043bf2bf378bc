"""Triton's protobuf messages, from the schemas that the build takes out of tritonclient."""

from importlib import resources
from types import SimpleNamespace
from typing import Any

from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message_factory import GetMessageClass

# In the default pool they would clash with those of another release of tritonclient in the same program.
_POOL = DescriptorPool()


def _load(name: str) -> Any:
    """What protoc's module would hold: the messages, and the values of the enums."""
    schema = _POOL.AddSerializedFile(resources.files("migload.models").joinpath(name).read_bytes())
    return SimpleNamespace(
        **{name: GetMessageClass(message) for name, message in schema.message_types_by_name.items()},
        **{value.name: value.number for enum in schema.enum_types_by_name.values() for value in enum.values},
    )


model_config_pb2 = _load("triton.model_config.binpb")
service_pb2 = _load("triton.grpc_service.binpb")
