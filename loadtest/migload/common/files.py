"""Result folders, and the versioned JSON documents in them."""

import itertools
import json
import os
import re
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import platformdirs
from pydantic import ConfigDict, ValidationError

from migload.common.errors import BadInput, CannotMeasure
from migload.common.progress import note
from migload.common.serialisable import Serialisable
from migload.common.validation import problem

FORMAT = 1
SCENARIO_FILE = "scenario.yaml"
PROFILE_FILE = "profile.csv"
LOCK_FILE = ".lock"


class Record(Serialisable):
    """A stored value. Unknown keys are ignored, so that adding one is no change of format."""

    model_config = ConfigDict(extra="ignore")


class Document(Record):
    """The top level of a stored JSON file."""

    format: int = FORMAT


D = TypeVar("D", bound=Document)


def check_format(version: object, where: object) -> None:
    if version == FORMAT:
        return
    if isinstance(version, int) and version > FORMAT:
        raise BadInput(f"{where} has format {version}, and this migload reads {FORMAT}. Upgrade migload.")
    raise BadInput(f"{where} has the unknown format {version!r}. This migload reads format {FORMAT}.")


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that replaces `path` in one step: a crash or a full disk leaves the old content whole."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.part")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_atomically(path: Path, content: str | bytes) -> None:
    with replacing(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def write_document(path: Path, document: Document) -> None:
    write_atomically(path, document.model_dump_json(indent=2) + "\n")


def read_document(path: Path, kind: type[D]) -> D:
    try:
        content: Any = json.loads(path.read_bytes())
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path} is not JSON ({error}). Give a file that migload wrote.") from error
    check_format(content.get("format") if isinstance(content, dict) else None, path)
    try:
        return kind.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise BadInput(f"{path}: {place}: {problem(first)} Restore the file as migload wrote it.") from error


def short_hash(*parts: object) -> str:
    import hashlib

    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:16]


def content_hash(paths: Iterable[Path]) -> str:
    """Of what files and folders hold, wherever they lie. Hidden files and Python's caches do not count."""
    return short_hash(*map(_content, paths))


def _content(path: Path) -> object:
    if path.is_dir():
        shown = (inner for inner in path.iterdir() if not inner.name.startswith((".", "__pycache__")))
        return {inner.name: _content(inner) for inner in shown}
    if not path.is_file():
        return None
    status = path.stat()
    return _file_hash(path, status.st_size, status.st_ctime_ns)


@cache
def _file_hash(path: Path, *_version: int) -> str:
    import hashlib

    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error


def cache_path(name: str, *, grows: bool = False) -> Path:
    """A place in the user's cache, or among the temporary files if that is read-only and lacks it.

    What `grows` is written to again, so a read-only copy of it will not do.
    """
    usual = platformdirs.user_cache_path("migload") / name
    nearest = next(place for place in (usual, *usual.parents) if os.access(place, os.F_OK))
    if os.access(nearest, os.W_OK) or (nearest == usual and not grows):
        return usual
    spare = Path(tempfile.gettempdir(), f"migload-cache-{os.getuid()}")
    with suppress(OSError):
        spare.mkdir(mode=0o700, exist_ok=True)
        # Programs are run from it, and anyone could have made it.
        if (status := spare.lstat()).st_uid == os.getuid() and not status.st_mode & 0o022:
            return spare / name
    raise CannotMeasure(f"Cannot write to {usual.parent}. Set XDG_CACHE_HOME to another folder.")


def safe_name(name: str) -> str:
    """`name` as a single path component that cannot leave its folder or pass for a flag."""
    return re.sub(r"[^\w.+-]", "_", name, flags=re.ASCII).lstrip(".-")[:100] or "_"


@contextmanager
def locked(folder: Path, noun: str = "run", wait_s: float = 0) -> Iterator[None]:
    """Keep other migload processes out of a run's or a study's folder. The lock ends with its holder."""
    from filelock import FileLock, Timeout

    lock = FileLock(folder / LOCK_FILE)
    try:
        lock.acquire(wait_s)
    except Timeout:
        raise BadInput(f"A {noun} is still writing to {folder}. Wait for it to end, or stop it.") from None
    except OSError:
        pass  # Some network file systems have no locks, and that is no reason to refuse a run.
    try:
        yield
    finally:
        lock.release()


def check_unused(out: Path | None) -> None:
    if out and out.exists() and not (out.is_dir() and all(path.name == LOCK_FILE for path in out.iterdir())):
        raise BadInput(f"{out} is not empty, and migload overwrites nothing. Choose another --out.")


def claim_folder(out: Path | None, label: str) -> Path:
    """Make the folder for a result: `out`, which must be empty, or a new one under `results/`."""
    try:
        if out is None:
            return _new_folder(Path("results", f"{time.strftime('%Y%m%d-%H%M%S')}-{safe_name(label)}"))
        check_unused(out)
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BadInput(f"Cannot make {error.filename}: {error.strerror}. Choose another --out.") from error
    return out


def numbered_folder(parent: Path, label: str, digits: int = 3) -> Path:
    """Make the next folder in `parent`. One that a kill left unfinished keeps its number."""
    parent.mkdir(exist_ok=True)
    number = sum(1 for _ in parent.iterdir()) + 1
    return claim_folder(parent / f"{number:0{digits}}-{safe_name(label)}", label)


def _new_folder(stem: Path) -> Path:
    stem.parent.mkdir(exist_ok=True)
    folder, numbers = stem, itertools.count(2)
    while True:
        with suppress(FileExistsError):
            folder.mkdir()
            return folder
        folder = stem.with_name(f"{stem.name}-{next(numbers)}")


@contextmanager
def exclusive(path: Path, doing: str, fix: str) -> Iterator[None]:
    """Hold the lock at `path`, waiting for it if need be. `fix` is the advice if its folder is read-only."""
    from filelock import FileLock, Timeout

    lock = FileLock(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except Timeout:
        note(f"Another migload is {doing}. Waiting for it ...")
        lock.acquire()
    except OSError as error:
        raise CannotMeasure(f"Cannot write to {path.parent}: {error.strerror}. {fix}") from error
    try:
        yield
    finally:
        lock.release()
