"""Proof that the embedded Triton hands tensors over intact. `backends/numpy2.py` says why it might not."""

import tempfile
from contextlib import closing, suppress
from pathlib import Path

import numpy as np

from migload.common.errors import CannotMeasure
from migload.load.protocols.base import Refused
from migload.load.protocols.grpc.client import infer_arrays
from migload.scenario.layout import SliceSpec
from migload.serving import embedded
from migload.serving.emulation import INPUT_LENGTH, echo_entry
from migload.serving.launchers import Embedded, Recipe
from migload.serving.layout import Slice
from migload.serving.server import Server
from migload.serving.slices import cpu_env

_KNOWN = np.arange(1, 2 * INPUT_LENGTH + 1, dtype=np.float32).reshape(2, INPUT_LENGTH)


def ensure_round_trip() -> None:
    """Check once for each installed server and version of NumPy, since those decide the outcome."""
    passed = embedded.install_folder() / f"passed-numpy-{np.__version__}"
    if not passed.exists():
        check_round_trip()
        with suppress(OSError):
            passed.touch()


def check_round_trip() -> None:
    with tempfile.TemporaryDirectory() as logs:
        entry = echo_entry("echo", len(_KNOWN), {INPUT_LENGTH: {1: 0.0}})
        where = Slice(SliceSpec(slice="1cpu"), "1cpu", 1, env=cpu_env(1))
        recipe = Recipe(Embedded(), [entry], Path(logs, "triton.log"), where)
        with closing(Server("check", recipe, [entry.name])) as server:
            server.restart()
            # An output whose bytes do not fill its shape is refused, or cannot be read.
            with suppress(Refused, ValueError):
                if np.array_equal(
                    infer_arrays(server.url, entry.name, {"INPUT": _KNOWN}, 60)["OUTPUT"], _KNOWN
                ):
                    return
    raise CannotMeasure(
        f"The embedded Triton garbles tensors with NumPy {np.__version__}. Install the NumPy that "
        "constraints.txt names, as `make setup` does, or use `server: {launcher: docker}`."
    )
