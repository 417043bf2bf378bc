"""The process that trains: forward, loss, backward and an SGD update on generated data, step after step."""

import resource
import time
from array import array
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil
import torch

from migload.common.errors import BadInput, CannotMeasure
from migload.models.builders import TorchModel, build_model
from migload.models.signature import BATCH

_REPORT_PERIOD_S = 0.05
# Small enough for any model to stay finite for days, since NaNs and denormals change a step's time.
_LEARNING_RATE = 1e-5
_SHARE_OF_FREE_MEMORY = 0.9


def work(connection: Connection) -> None:
    spec, device = connection.recv()
    model = build_model(spec)
    _move(model, device)
    sizes = (pair for tensor in model.inputs for pair in zip(tensor.dims, tensor.shape(1), strict=True))
    varying = [(dim, size) for dim, size in sizes if isinstance(dim, str)]
    if (BATCH, 1) not in varying:
        raise BadInput("no input has a batch dimension. Start each with one, like float32:batch,3,224,224.")
    connection.send(next((size for dim, size in varying if dim != BATCH), None))
    while True:
        batch, length, steps_file = connection.recv()
        _train(connection, steps_file, _stepper(model, batch, length, device, half=spec.fp16))


def _move(model: TorchModel, device: str) -> None:
    if not any(parameter.requires_grad for parameter in model.module.parameters()):
        raise BadInput("it has no parameter to train. Give a model that has.")
    if device == "cpu":
        _limit_memory()
    elif not torch.cuda.is_available():
        raise CannotMeasure(
            f"torch {torch.__version__} sees no CUDA device on this slice. Install a build with CUDA."
        )
    model.module.to(device).train()


def _limit_memory() -> None:
    """A batch that is too large then fails to allocate, before the kernel kills some other process."""
    with suppress(OSError, ValueError, AttributeError):
        Path("/proc/self/oom_score_adj").write_text("1000")
        free = int(_SHARE_OF_FREE_MEMORY * psutil.virtual_memory().available)
        hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
        resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + free, hard))


def _stepper(
    model: TorchModel, size: int, length: int | None, device: str, *, half: bool
) -> Callable[[], None]:
    """A function that takes one step, and returns once the device has finished it."""
    on_gpu = device == "cuda"
    if on_gpu:
        # Memory still cached from the previous size would count towards this one.
        torch.cuda.empty_cache()
    batch = [tensor.to(device) for tensor in model.example(size, length)]
    optimiser = torch.optim.SGD(model.module.parameters(), lr=_LEARNING_RATE, momentum=0.9)
    scaler = torch.amp.GradScaler(enabled=half and on_gpu)

    def step() -> None:
        optimiser.zero_grad()
        with torch.autocast("cuda", enabled=half and on_gpu):
            loss = _loss(model.module(*batch))
        scaler.scale(loss).backward()
        scaler.step(optimiser)
        scaler.update()
        if on_gpu:
            torch.cuda.synchronize()

    return step


def _loss(outputs: tuple[Any, ...]) -> Any:
    """Targets are drawn afresh, so that the gradients never die away."""
    losses = []
    for output in (output for output in outputs if output.requires_grad):
        if output.ndim > 1 and output.shape[-1] > 1:
            scores = output.flatten(0, -2)
            labels = torch.randint(scores.shape[1], scores.shape[:1], device=scores.device)
            losses.append(torch.nn.functional.cross_entropy(scores, labels))
        else:
            losses.append(torch.nn.functional.mse_loss(output, torch.randn_like(output)))
    if not losses:
        raise BadInput("no output depends on its parameters. Return scores, and not their argmax.")
    return sum(losses)


def _train(connection: Connection, steps_file: Path, step: Callable[[], None]) -> None:
    """Step until the next order comes. Their ends go to a file, as a pipe could fill and stall them."""
    ends_s, reported_s = array("d"), 0.0
    with steps_file.open("ab", buffering=0) as file:
        while ends_s or not connection.poll():
            step()
            ends_s.append(time.monotonic())
            if ends_s[-1] - reported_s >= _REPORT_PERIOD_S:
                file.write(ends_s)
                ends_s, reported_s = array("d"), ends_s[-1]
