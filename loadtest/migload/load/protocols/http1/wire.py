"""What HTTP requests are made of, and what a failed response means."""

import re
from dataclasses import replace
from http import HTTPStatus
from urllib.parse import urlsplit

import orjson

from migload.load.access import metadata
from migload.load.address import Address
from migload.load.job import Access
from migload.load.outcomes import Status

_SHED = (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE)


class BadResponse(Exception):
    """A response that fails its request. The message goes in the record."""

    def __init__(self, message: str, status: Status = Status.ERROR) -> None:
        super().__init__(message)
        self.status = status


class HttpSite:
    """An endpoint whose URL is like `https://host:8443/v1`. Its scheme decides on TLS."""

    def __init__(self, address: Address, access: Access) -> None:
        parts = urlsplit(address.url)
        tls = parts.scheme == "https"
        host = parts.netloc if parts.port else f"{parts.netloc}:{443 if tls else 80}"
        self.url, self.path = address.url, parts.path
        self.address = replace(address, url=host)
        self.access = replace(access, tls=tls)
        self.headers = {
            "host": address.authority or parts.netloc,
            "user-agent": "migload",
            "accept-encoding": "identity",
            **dict(metadata(access)),
        }

    def head(self, path: str) -> bytes:
        """The start of every request for `path`. The bytes of `framed` complete it."""
        return f"POST {path} HTTP/1.1\r\n".encode() + _lines(self.headers)


def framed(body: bytes, headers: dict[str, str] | None = None) -> bytes:
    """A request's own headers and its body, which is JSON unless `headers` gives a content-type."""
    own = _lines({"content-type": "application/json"} | (headers or {}))
    return b"%bcontent-length: %d\r\n\r\n%b" % (own, len(body), body)


def unframed(request: bytes) -> tuple[dict[str, str], bytes]:
    """The headers and the body that `framed` joined."""
    lines, _, body = request.partition(b"\r\n\r\n")
    return dict(line.split(": ", 1) for line in lines.decode().split("\r\n")), body


def refusal(code: int, body: bytes) -> BadResponse:
    try:
        said = error_text(orjson.loads(body))
    except orjson.JSONDecodeError:
        text = body.decode(errors="replace")
        said = title[1] if (title := re.search(r"<title>([^<]*)", text)) else text
    message = ": ".join(filter(None, (f"HTTP {code}", " ".join(said.split()))))
    return BadResponse(message, Status.REJECTED if code in _SHED else Status.ERROR)


def error_text(error: object) -> str:
    """The message of an error in JSON. Each server has its own nesting."""
    if isinstance(error, dict):
        for key in ("error", "message", "detail"):
            if error.get(key):
                return error_text(error[key])
    return error if isinstance(error, str) else orjson.dumps(error).decode()


def _lines(headers: dict[str, str]) -> bytes:
    return "".join(f"{name}: {value}\r\n" for name, value in headers.items()).encode()
