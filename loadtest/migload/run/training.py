"""A training job: real PyTorch steps in a process that is confined to one slice."""

import secrets
import time
from array import array
from bisect import bisect_left
from collections.abc import Sequence
from pathlib import Path

from migload.common.errors import BadInput, CannotMeasure, did_you_mean
from migload.common.extras import require
from migload.common.files import safe_name
from migload.common.torch_process import TorchProcess
from migload.gpu.installed import cudnn_env
from migload.models.specs import check_spec
from migload.scenario.schema import Scenario
from migload.scenario.servers import ModelSpec
from migload.scenario.sources import BUILTINS, Kind, source_kind
from migload.serving.layout import Slice

STEP_TIMEOUT_S = 600.0
# The first steps allocate the gradients and the optimiser's state, and choose kernels.
WARM_UP_STEPS = 2
_LOOK_S = 0.05


def training_spec(scenario: Scenario, name: str) -> ModelSpec:
    """The model to train: a key of `models`, or a built-in. It checks all it can without loading torch."""
    if name not in scenario.exported and name.lower() not in BUILTINS:
        raise BadInput(
            f"Cannot train '{name}': it is neither under 'models' nor built in."
            f"{did_you_mean(name, [*scenario.exported, *BUILTINS])}"
        )
    spec = scenario.exported.get(name) or ModelSpec(source=name)
    if (kind := source_kind(spec.source)) is Kind.ONNX:
        raise BadInput(f"Cannot train '{name}' from an ONNX file. Give its module:factory as the source.")
    check_spec(name, spec)
    require(f"Training '{name}'", "torch", *(() if kind is Kind.FACTORY else ("transformers",)))
    return spec


class Trainer(TorchProcess):
    """It builds its model once, and trains at one size after another. Several can load torch side by side."""

    usual_length: int | None = None
    """After `wait_built`: None if only the batch dimension varies."""

    def __init__(self, name: str, spec: ModelSpec, where: Slice, log_folder: Path) -> None:
        log_folder.mkdir(parents=True, exist_ok=True)
        log = log_folder / f"training-{safe_name(name)}-{safe_name(where.name)}.log"
        super().__init__("migload.run.training_child", cudnn_env() | dict(where.env), log, where.cpus)
        self._failing = f"Cannot train '{name}'"
        self.send((spec, "cuda" if where.uuid else "cpu"))

    def wait_built(self) -> None:
        self.usual_length = self.receive(self._failing)

    def train(self, batch: int, length: int | None = None) -> None:
        """Forget the steps so far, and go on at this size. It returns at once."""
        self._steps_file = self.folder / secrets.token_hex(8)
        self._steps_file.touch()
        self.send((batch, length, self._steps_file))

    def wait_steps(self, count: int, since_s: float = 0.0) -> None:
        """Return once `count` steps have ended at or after a time on the monotonic clock."""
        began_s = time.monotonic()
        while len(ends_s := self.steps()) - bisect_left(ends_s, since_s) < count:
            if time.monotonic() > max([began_s, *ends_s[-1:]]) + STEP_TIMEOUT_S:
                stuck = f"it took no step in {STEP_TIMEOUT_S:.0f} s"
                raise CannotMeasure(f"{self._failing}: {stuck}. Lower its batch, or see {self.log}")
            time.sleep(_LOOK_S)

    def steps(self) -> Sequence[float]:
        """The `time.monotonic()` at which each step ended, known within 0.05 s. It raises if the job died."""
        while self.poll() is not None:
            self.receive(self._failing)
        return array("d", self._steps_file.read_bytes())
