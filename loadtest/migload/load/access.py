"""TLS and metadata. Secrets are read where they are used, and are kept out of every message."""

import os
import re
from pathlib import Path
from typing import Any

from migload.common.errors import BadInput
from migload.load.job import Access


def metadata(access: Access) -> list[tuple[str, str]]:
    headers = []
    for key, (text, variable) in access.headers.items():
        if variable and not _secret(variable):
            raise BadInput(f"The header '{key}' needs the environment variable {variable}. Set it.")
        value = text + (_secret(variable) if variable else "")
        if not re.fullmatch(r"[ -~]*", value):
            raise BadInput(f"The header '{key}' holds characters that gRPC forbids. Use printable ASCII.")
        headers.append((key, value))
    return headers


def redact(text: str, access: Access) -> str:
    """A server may quote our token in its error."""
    for _, variable in access.headers.values():
        if variable and _secret(variable):
            text = text.replace(_secret(variable), f"${{{variable}}}")
    return text


def open_channel(url: str, access: Access) -> Any:
    """A grpcio channel with a connection of its own, no limit on size and no proxy."""
    # grpcio would log each failed handshake on the terminal, where our own error goes.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    import grpc

    options: dict[str, int | str] = {
        "grpc.max_send_message_length": -1,
        "grpc.max_receive_message_length": -1,
        "grpc.use_local_subchannel_pool": 1,
        "grpc.enable_http_proxy": 0,
        "grpc.initial_reconnect_backoff_ms": 100,
        "grpc.max_reconnect_backoff_ms": 100,
    }
    if not access.tls:
        return grpc.insecure_channel(url, list(options.items()))
    if access.server_name:
        options["grpc.ssl_target_name_override"] = access.server_name
    credentials = grpc.ssl_channel_credentials(_pem(access.ca), _pem(access.key), _pem(access.cert))
    return grpc.secure_channel(url, credentials, list(options.items()))


def _secret(variable: str) -> str:
    return os.environ.get(variable, "").strip()


def _pem(path: str | None) -> bytes | None:
    try:
        content = Path(path).read_bytes() if path else None
    except OSError as error:
        raise BadInput(
            f"Cannot read {path}: {error.strerror}. Every Locust worker needs this file."
        ) from error
    if content is not None and b"-----BEGIN" not in content:
        raise BadInput(f"{path} is not a PEM file. Convert it with openssl.")
    return content
