"""A child for work that loads torch or users' code, so that the process that supervises a run stays small."""

import os
import sys
import tempfile
import traceback
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

from migload.common.errors import BadInput, CannotMeasure, MigloadError
from migload.common.processes import Child, describe_exit

# The GPUs of this host may be other people's.
_NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


class TorchProcess(Child):
    """It calls `work(connection)` of a module. Its scratch `folder` lies in `under`, and ends with it."""

    def __init__(
        self,
        module: str,
        env: Mapping[str, str] = _NO_GPU,
        log: Path | None = None,
        cpus: Sequence[int] | None = None,
        under: Path | None = None,
    ) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix=".migload-", dir=under))
        self.log = log or self.folder / "log"
        self._connection, theirs = Pipe()
        argv = [sys.executable, "-P", "-m", __name__, module, str(fd := theirs.fileno())]
        cleanup = ["rm", "-rf", "--", str(self.folder)]
        with theirs:
            super().__init__(
                argv, env={**os.environ, **env}, log=self.log, pass_fds=[fd], cpus=cpus, cleanup=cleanup
            )

    def send(self, order: object) -> None:
        with suppress(OSError):
            self._connection.send(order)

    def receive(self, failing: str) -> Any:
        """Its next answer. What it raised is raised here, with `failing` in front, and so is its end."""
        try:
            answer = self._connection.recv()
        except (EOFError, OSError):
            ending = describe_exit(self.process.wait())
            last = self.log.read_text(errors="replace").strip().rpartition("\n")[2]
            answer = CannotMeasure(f"its process {ending}. Check free memory and disk. {last}")
        if isinstance(answer, MigloadError):
            raise type(answer)(f"{failing}: {answer}")
        return answer


if __name__ == "__main__":
    connection = Connection(int(sys.argv[2]))
    # A fork that kept it open would hide this process's end.
    os.register_at_fork(after_in_child=connection.close)
    try:
        import_module(sys.argv[1]).work(connection)
    except Exception as error:
        traceback.print_exc()
        text = str(error) if isinstance(error, MigloadError) else f"{type(error).__name__}: {error}"[:1000]
        connection.send(BadInput(text) if isinstance(error, BadInput) else CannotMeasure(text))
        os._exit(1)
