"""Users' text files in any usual encoding, and names made safe to show."""

import json
import re
from pathlib import Path

from migload.common.errors import BadInput

MAX_FILE_BYTES = 1 << 30
FORMULA = r"'*[=+\-@\t\r]"


def read_text(path: Path, max_bytes: int = MAX_FILE_BYTES) -> str:
    """The text of a file, with every line ending turned into `\\n`."""
    try:
        with path.open("rb") as file:
            size = path.stat().st_size
            data = b"" if size > max_bytes else file.read(size or max_bytes + 1)
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if max(size, len(data)) > max_bytes:
        limit = f"{max_bytes >> 30} GiB" if max_bytes >> 30 else f"{max_bytes >> 20} MiB"
        raise BadInput(f"{path} is over the limit of {limit} for such a file. Shorten it.")
    return _decode(path, data).replace("\r\n", "\n").replace("\r", "\n")


def _decode(path: Path, data: bytes) -> str:
    from charset_normalizer import from_bytes

    # The library's scores suit prose, and misread short files and tables of numbers. With no chunk to score,
    # it takes the Unicode encoding that the file's first bytes show, if all of it decodes.
    encodings = [json.detect_encoding(data).removesuffix("-sig"), "cp1252"]
    match = from_bytes(data, steps=1, chunk_size=0, cp_isolation=encodings, preemptive_behaviour=False).best()
    if match is None or match.encoding == "cp1252":
        _refuse_damaged_utf8(path, data)
    if match is None or "\0" in str(match):
        raise BadInput(f"{path} is not a text file. Save it as UTF-8 text.")
    return str(match)


def _refuse_damaged_utf8(path: Path, data: bytes) -> None:
    """Read as Windows-1252, every sound UTF-8 character of such a file would be garbled."""
    text = data.decode(errors="replace")
    if 0 < 2 * text.count("\ufffd") <= len(text) - len(text.encode("ascii", errors="ignore")):
        line = text.count("\n", 0, text.index("\ufffd")) + 1
        raise BadInput(
            f"{path}, line {line}: a byte here is not UTF-8, although the file's other characters are. "
            "Retype that character, and save the file as UTF-8."
        )


def printable(text: str) -> str:
    """`text` without the control characters that would steer a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "?", text)


def no_formula(text: str) -> str:
    """`text` with a leading `'` if a spreadsheet would run it."""
    return f"'{text}" if re.match(FORMULA, text.lstrip(" ")) else text


def comma_list(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def word_list(text: str | None) -> list[str]:
    """For items that hold no space, so that commas and spaces both separate them."""
    return (text or "").replace(",", " ").split()
