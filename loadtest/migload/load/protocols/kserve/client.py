"""The calls to a KServe v2 server that are not load: metadata, statistics and single requests.

Only the metadata and the inference call are standard. The rest are Triton's extensions, which may be missing.
"""

import math
import secrets
from abc import abstractmethod
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import cached_property
from itertools import pairwise, takewhile
from typing import Any

from migload.common.errors import CannotMeasure, MigloadError, did_you_mean
from migload.load.address import Balancing
from migload.load.inputs.model_info import ModelInfo, TensorInfo
from migload.load.inputs.payloads import PayloadPool, build_pool
from migload.load.inputs.tensors import DATATYPES, Tensor
from migload.load.inputs.understood import Encoding
from migload.load.protocols.base import Client, NoSuchModel
from migload.load.protocols.kserve.regions import Region
from migload.load.protocols.kserve.requests import InferRequest, infer_request
from migload.load.protocols.retries import Lasting, persist
from migload.load.protocols.transport import SequenceStep
from migload.models.config import RANGE_PARAMETER, SHAPE_PARAMETER, ensemble_members, pb
from migload.scenario.workload import Workload

TIMEOUT_S = 5.0
# A balancer that picks at random between two servers sends all of these to one with a chance of 1 in 256.
TRIAL_CONNECTIONS = 8
_CONFIGURATION = "model_configuration"


class NoSuchCall(Lasting):
    """The server does not implement the call."""


class Declined(CannotMeasure):
    """The server has the call, and answered with this error."""


class BadCall(Declined, Lasting):
    """The error is about what was asked, and is no fault of the server's."""


class KServeClient(Client):
    url: str
    _has_statistics = True

    @abstractmethod
    def call(self, method: str, timeout_s: float = TIMEOUT_S, **fields: Any) -> Any:
        """The response to a call, both by their names in gRPC. May raise `NoSuchCall` and `Declined`."""

    @abstractmethod
    def _choose_encoding(self, workload: Workload, model: ModelInfo, first: InferRequest) -> Encoding: ...

    @abstractmethod
    def _encode(self, request: InferRequest, model: ModelInfo, encoding: Encoding) -> bytes: ...

    @abstractmethod
    def _twin(self) -> "KServeClient":
        """A client for the same address, on a connection of its own."""

    @cached_property
    def about(self) -> Any:
        """The server's `name`, `version` and `extensions`. None if it does not say."""
        with suppress(NoSuchCall):
            return self._ask("ServerMetadata")
        return None

    def has(self, extension: str) -> bool:
        return self.about is not None and extension in self.about.extensions

    def version(self) -> str | None:
        return None if self.about is None else self.about.version or None

    def product(self) -> str | None:
        # Triton's name is whatever --id says.
        if self.has(_CONFIGURATION):
            return None
        return (self.about and self.about.name) or "a KServe v2 server"

    def ready_models(self) -> list[str]:
        with suppress(MigloadError):
            return list(dict.fromkeys(m.name for m in self._ask("RepositoryIndex", ready=True).models))
        return []

    def model(self, name: str, version: str = "") -> ModelInfo:
        try:
            described = self._ask("ModelMetadata", name=name, version=version)
        except Declined:
            raise self._missing(name, version) from None
        try:
            config = self._ask("ModelConfig", name=name, version=version).config
        except (NoSuchCall, Declined) as error:
            if isinstance(error, Declined) and self.has(_CONFIGURATION):
                raise self._missing(name, version) from None
            return standard_model_info(name, described)
        info = model_info(described, config)
        # Triton's default is a second.
        idle_s = (config.sequence_batching.max_sequence_idle_microseconds or 1e6) / 1e6
        info = replace(info, sequence_idle_s=idle_s if info.stateful else math.inf)
        return with_members(info, [self.model(member) for member in info.members])

    def build_pool(
        self, workload: Workload, model: ModelInfo, seed: int, region: Region | None = None
    ) -> PayloadPool:
        """With a `region`, the tensors go there and not into the requests."""
        encoding: Encoding | None = None

        def encode(workload: Workload, model: ModelInfo, tensors: dict[str, Tensor]) -> bytes:
            nonlocal encoding
            request = infer_request(workload, model, tensors, region)
            encoding = encoding or self._choose_encoding(workload, model, request)
            return self._encode(request, model, encoding)

        pool = build_pool(workload, model, seed, encode)
        assert pool.understood and encoding
        pool.understood.encoding = Encoding.SHARED_MEMORY if region else encoding
        return pool

    def statistics(self) -> dict[str, Counter[str]]:
        totals: dict[str, Counter[str]] = defaultdict(Counter)
        try:
            for version in self.call("ModelStatistics", 1).model_stats if self._has_statistics else ():
                totals[version.name].update(counters(version))
        except MigloadError as error:
            self._has_statistics = not isinstance(error, NoSuchCall)
        return totals

    def balancing(self) -> Balancing | None:
        """One server's counters never fall. The probe has raised those of a single replica."""
        if _counters_fall([self] * (TRIAL_CONNECTIONS + 1)):
            return Balancing.REQUESTS
        if not self._has_statistics:
            return None
        with ExitStack() as stack, ThreadPoolExecutor(TRIAL_CONNECTIONS) as pool:
            others = [stack.enter_context(closing(self._twin())) for _ in range(TRIAL_CONNECTIONS)]
            # All connect at once, as each handshake may cross an ocean.
            list(pool.map(KServeClient.statistics, others))
            return Balancing.CONNECTIONS if _counters_fall([self, *others, self]) else None

    def _ask(self, method: str, **fields: Any) -> Any:
        return persist(lambda: self.call(method, **fields))

    def _missing(self, name: str, version: str) -> NoSuchModel:
        ready = self.ready_models()
        if version and name in ready:
            return NoSuchModel(
                f"{self.url} has no version {version} of '{name}'. Change or remove 'version'."
            )
        hint = did_you_mean(name, ready) or " Check the name, and that the server has loaded it."
        return NoSuchModel(f"{self.url} has no model '{name}' ready.{hint}")


def with_members(info: ModelInfo, members: list[ModelInfo]) -> ModelInfo:
    """An ensemble has the traits of its steps."""
    models = [info, *members]
    return replace(
        info,
        sequence_idle_s=min(model.sequence_idle_s for model in models),
        members=tuple(dict.fromkeys(name for model in models for name in model.members)),
        stateful=any(model.stateful for model in models),
        caches=any(model.caches for model in models),
        text_ids=any(model.text_ids for model in models),
        decoupled=any(model.decoupled for model in models),
    )


def lone_step(model: ModelInfo) -> SequenceStep:
    """A sequence of one step. The engines' sequence ids stay below its own."""
    number = 2**30 + 1 + secrets.randbelow(2**29)
    return SequenceStep(str(number) if model.text_ids else number, True, True)


def _counters_fall(clients: list[KServeClient]) -> bool:
    readings = list(takewhile(bool, map(KServeClient.statistics, clients)))
    return any(before[model] - after[model] for before, after in pairwise(readings) for model in before)


def standard_model_info(name: str, metadata: Any) -> ModelInfo:
    """With no config to say so, an open first dimension in every input is taken for the batch."""

    def has_batch(entry: Any) -> bool:
        return entry.shape[:1] == [-1] and (len(entry.shape) > 1 or entry.datatype == "BYTES")

    def tensor(entry: Any) -> TensorInfo:
        batched = batching and entry.shape[:1] == [-1]
        return TensorInfo(entry.name, entry.datatype, tuple(entry.shape[batched:]), batched=batched)

    # A server may list an input and say nothing of it.
    inputs = metadata.inputs if all(entry.datatype in DATATYPES for entry in metadata.inputs) else []
    batching = all(map(has_batch, inputs))
    return ModelInfo(
        name=name,
        inputs={entry.name: tensor(entry) for entry in inputs},
        outputs={entry.name: tensor(entry) for entry in metadata.outputs if entry.datatype in DATATYPES},
        has_config=False,
    )


def model_info(metadata: Any, config: Any) -> ModelInfo:
    batching = config.max_batch_size > 0
    declared = {entry.name: entry for entry in config.input}

    def hint(key: str) -> tuple[int, ...] | None:
        if key not in config.parameters:
            return None
        try:
            return tuple(int(part) for part in config.parameters[key].string_value.split(","))
        except ValueError:
            return None

    def tensor(entry: Any) -> TensorInfo:
        own = declared.get(entry.name)
        return TensorInfo(
            entry.name,
            entry.datatype,
            tuple(entry.shape[1:] if batching else entry.shape),
            optional=bool(own and own.optional),
            batched=batching and not (own and own.is_shape_tensor),
            usual_shape=hint(SHAPE_PARAMETER + entry.name),
            usual_range=hint(RANGE_PARAMETER + entry.name),
        )

    controls = [control for entry in config.sequence_batching.control_input for control in entry.control]
    return ModelInfo(
        name=metadata.name,
        inputs={entry.name: tensor(entry) for entry in metadata.inputs},
        outputs={entry.name: tensor(entry) for entry in metadata.outputs},
        max_batch=config.max_batch_size,
        decoupled=config.model_transaction_policy.decoupled,
        stateful=config.HasField("sequence_batching"),
        text_ids=any(control.data_type == pb.TYPE_STRING for control in controls),
        caches=config.response_cache.enable,
        members=tuple(ensemble_members(config)),
    )


def counters(stats: Any) -> dict[str, int]:
    """`inference_stats` counts a batch's time once for each request in it, and `batch_stats` once."""

    def compute_ns(part: Any) -> int:
        return int(part.compute_input.ns + part.compute_infer.ns + part.compute_output.ns)

    requests = stats.inference_stats
    return {
        "succeeded": requests.success.count,
        "failed": requests.fail.count,
        "inferences": stats.inference_count,
        "executions": stats.execution_count,
        "server_ns": requests.success.ns,
        "queue_ns": requests.queue.ns,
        "compute_ns": compute_ns(requests),
        "busy_ns": sum(map(compute_ns, stats.batch_stats)),
        **{f"executions@{size.batch_size}": size.compute_infer.count for size in stats.batch_stats},
        **{f"busy_ns@{size.batch_size}": compute_ns(size) for size in stats.batch_stats},
    }
