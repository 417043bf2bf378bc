"""Where the earlier state of a changed GPU is kept. Every command looks here, so it imports little."""

import shlex
import sys
from contextlib import suppress
from pathlib import Path

from migload.common.errors import CannotMeasure
from migload.gpu.locks import held_alone, state_path

_SUFFIX = ".journal.json"


def journal_path(uuid: str) -> Path:
    return state_path(uuid + _SUFFIX)


def abandoned() -> list[str]:
    """The GPUs that were changed by a migload that no longer runs."""
    pattern = journal_path("GPU-*")
    names = [path.name for path in sorted(pattern.parent.glob(pattern.name))]
    uuids = [name.removeprefix("migload-").removesuffix(_SUFFIX) for name in names]
    return [uuid for uuid in uuids if not held_alone(uuid)]


def pending_notice() -> str | None:
    with suppress(OSError, CannotMeasure):
        if uuids := abandoned():
            return f"An earlier migload ended before it restored {', '.join(uuids)}. Run: migload restore"
    return None


def as_root() -> str:
    """The running command under sudo, which forgets the PATH but must keep the choice of GPUs."""
    program = Path(sys.argv[0]).absolute()
    keep = "--preserve-env=CUDA_VISIBLE_DEVICES,MIGLOAD_STATE_DIR"
    if program.name in ("migload", "locust"):
        return shlex.join(["sudo", keep, str(program), *sys.argv[1:]])
    return f"sudo {keep} {shlex.quote(str(Path(sys.executable).with_name('migload')))} run SCENARIO"
