"""Users' text files in any usual encoding, and names made safe to show."""

import codecs
import re
from pathlib import Path

from migload.common.errors import BadInput

MAX_FILE_BYTES = 1 << 30
FORMULA = r"'*[=+\-@\t\r]"

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: Path, max_bytes: int = MAX_FILE_BYTES) -> str:
    """The text of a file, with every line ending turned into `\\n`."""
    try:
        with path.open("rb") as file:
            size = path.stat().st_size
            data = b"" if size > max_bytes else file.read(size or max_bytes + 1)
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if max(size, len(data)) > max_bytes:
        raise BadInput(f"{path} is over the limit of {max_bytes >> 20} MiB for such a file. Cut it down.")
    try:
        text = _decode(data)
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise BadInput(f"{path} is not a text file. Save it as UTF-8 text.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _decode(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return data.decode(encoding)
    if b"\0" in data[:2]:
        return data.decode("utf-16-be" if data[0] == 0 else "utf-16-le")
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data.decode("cp1252")


def printable(text: str) -> str:
    """`text` without the control characters that would steer a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "?", text)


def no_formula(text: str) -> str:
    """`text` with a leading `'` if a spreadsheet would run it."""
    return f"'{text}" if re.match(FORMULA, text.lstrip(" ")) else text


def comma_list(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def word_list(text: str | None) -> list[str]:
    """For items that hold no space, so that commas and spaces both part them."""
    return (text or "").replace(",", " ").split()
