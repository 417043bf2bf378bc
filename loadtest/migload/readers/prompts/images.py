"""The images in a chat's messages. A URL is the server's to fetch, and a local file goes into the request."""

import base64
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from migload.common.errors import BadInput
from migload.readers.prompts.conversations import Message
from migload.scenario.data import IMAGE_SUFFIXES

_MOST_BYTES = 50 << 20
_MARK = "<image>"
_SIGNATURES = {
    b"\x89PNG": "png",
    b"\xff\xd8\xff": "jpeg",
    b"GIF8": "gif",
    b"RIFF": "webp",
    b"BM": "bmp",
    b"II*\0": "tiff",
    b"MM\0*": "tiff",
}


def named_in(cell: str) -> list[str]:
    """A cell of a column of images names one, or lists several."""
    try:
        names = json.loads(cell) if cell.startswith("[") else [cell]
    except (ValueError, RecursionError):
        names = [cell]
    return [name for name in names if isinstance(name, str) and name]


def is_at_hand(name: str, folder: Path) -> bool:
    return _is_url(name) or _is_file(_path(name, folder))


def with_images(messages: list[Message], names: list[str], table: Path) -> list[Message]:
    """With each image as OpenAI's part, and each local one by its whole path.

    Those of the row, in `names`, fill the places that the messages mark, or else go before the first words.
    """
    left = names[::-1]

    def placed(part: Any) -> list[Any]:
        text = part.get("text") if isinstance(part, dict) else None
        if isinstance(text, str) and left and _MARK in text:
            before, after = (piece.strip() for piece in text.split(_MARK, 1))
            image = _part(left.pop(), table)
            return [*[_words(before)] * bool(before), image, *(placed(_words(after)) if after else [])]
        if not isinstance(part, dict) or part.get("type") not in ("image_url", "image", "input_image"):
            return [part]
        given = next(filter(None, map(part.get, ("image_url", "image", "url", "path"))), None)
        keys = given if isinstance(given, dict) else {"url": given or (left.pop() if left else None)}
        return [_part(url, table, keys)] if isinstance(url := keys.get("url"), str) else [part]

    def filled(message: Message) -> Message:
        if not (isinstance(message.get("content"), list) or (left and _MARK in str(message.get("content")))):
            return message
        return message | {"content": [new for part in _parts(message) for new in placed(part)]}

    messages = list(map(filled, messages))
    if left and len(left) == len(names):
        first = next(message for message in messages if message["role"] == "user")
        content = [*(_part(name, table) for name in names), *_parts(first)]
        return [message | {"content": content} if message is first else message for message in messages]
    return messages


def image_urls(messages: list[Message]) -> list[str]:
    contents = (content for message in messages if isinstance(content := message.get("content"), list))
    return [url for content in contents for part in content if (url := _url(part))]


def with_urls(messages: list[Message], changed: Callable[[str], str]) -> list[Message]:
    def new(part: Any) -> Any:
        return (
            part | {"image_url": part["image_url"] | {"url": changed(url)}} if (url := _url(part)) else part
        )

    return [
        message | {"content": list(map(new, content))}
        if isinstance(content := message.get("content"), list)
        else message
        for message in messages
    ]


def as_sent(url: str) -> str:
    """Only an image leaves this machine, whichever file the data names."""
    if not (url.startswith("/") and _is_file(url)):
        return url
    if Path(url).stat().st_size > _MOST_BYTES:
        raise BadInput(f"{url} is over the limit of 50 MiB for an image. Scale it down.")
    content = Path(url).read_bytes()
    if not (kind := next((kind for start, kind in _SIGNATURES.items() if content.startswith(start)), None)):
        raise BadInput(f"{url} is not a PNG, JPEG, GIF, WebP, BMP or TIFF image. Save it as one of those.")
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _part(name: str, table: Path, keys: dict[str, Any] | None = None) -> dict[str, Any]:
    """A `file:` URL that is not here may be on the server's disk."""
    if not _is_url(name) and _is_file(path := _path(name, table.parent)):
        name = str(path)
    elif name.lower().endswith(IMAGE_SUFFIXES) and "://" not in name:
        raise BadInput(
            f"{table} names the image '{name}', which is not there. Give its path from that folder."
        )
    return {"type": "image_url", "image_url": (keys or {}) | {"url": name}}


def _path(name: str, folder: Path) -> Path:
    local = unquote(name.removeprefix("file://")) if name.startswith("file://") else name
    return folder.absolute() / local.replace("\\", "/")


def _is_file(path: str | Path) -> bool:
    """`Path.is_file` raises for a name that is too long, as bare base64 is."""
    return os.path.isfile(path)  # noqa: PTH113


def _is_url(name: str) -> bool:
    return name[:8].lower().startswith(("data:", "http://", "https://"))


def _url(part: Any) -> str | None:
    image = part.get("image_url") if isinstance(part, dict) else None
    return url if isinstance(image, dict) and isinstance(url := image.get("url"), str) else None


def _parts(message: Message) -> list[Any]:
    content = message.get("content") or ""
    return content if isinstance(content, list) else [_words(str(content))]


def _words(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}
