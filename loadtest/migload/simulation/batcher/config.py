"""How each model batches, by the scenario and its config.pbtxt, and what there cannot be simulated."""

from collections.abc import Sequence
from dataclasses import dataclass

from migload.common.errors import BadInput
from migload.load.inputs.lengths import lengths_of
from migload.models.config import (
    CONFIG_FILE,
    DEFAULT_MAX_BATCH,
    ModelConfig,
    backend_of,
    cannot_batch,
    ensemble_members,
    pb,
    read_config,
)
from migload.models.entries import Entry, check_model_name, has_versions
from migload.profiles.rows import MAX_BATCH, MAX_INSTANCES
from migload.scenario.layout import SliceSpec
from migload.scenario.schema import Scenario
from migload.scenario.slo import METRICS
from migload.scenario.workload import Workload
from migload.serving.staging import tuned_entries

# Triton's default-max-batch-size.
_COMPLETED_MAX_BATCH = 4
_MEASURE = "measure it with `migload capacity`"


@dataclass(frozen=True)
class Batching:
    max_batch: int
    instances: int = 1
    delay_s: float = 0.0
    preferred: tuple[int, ...] = ()
    dynamic: bool = True
    """False where every request runs alone."""
    ordered: bool = False
    """Answers wait for those of earlier batches, which matters only with several instances."""


def check_workload(workload: Workload) -> None:
    if workload.sequences:
        raise BadInput(
            f"'{workload.name}' sends sequences, and only the dynamic batcher is simulated. "
            "Measure it with `migload capacity`."
        )
    for bound in (bound for bound in workload.bounds if METRICS[bound.metric].needs):
        raise BadInput(
            f"A simulated request has one response, so {bound} of '{workload.name}' cannot be judged. "
            f"Remove that bound, or {_MEASURE}."
        )


def batching_of(
    scenario: Scenario, model: str, spec: SliceSpec, largest_batch: int, *, emulated: bool = False
) -> Batching:
    """How a server on this slice would batch. The model's files need not be there."""
    if own := scenario.exported.get(model):
        delay_s = own.queue_delay if spec.queue_delay is None else spec.queue_delay
        spec = spec.model_copy(update={"max_batch": spec.max_batch or own.max_batch, "queue_delay": delay_s})
    default_batch = DEFAULT_MAX_BATCH if own and not emulated else largest_batch
    batching = Batching(spec.max_batch or default_batch, spec.instances or 1, spec.queue_delay or 0.0)
    folder = scenario.model_repository / model
    if not emulated and ((folder / CONFIG_FILE).is_file() or (not own and has_versions(folder))):
        batching = _configured(scenario, model, spec, largest_batch)
    if batching.max_batch > MAX_BATCH or batching.instances * spec.servers > MAX_INSTANCES:
        raise BadInput(
            f"The simulator takes batches up to {MAX_BATCH:,} and {MAX_INSTANCES} instances on a slice. "
            f"Lower those of '{model}'."
        )
    return batching


def _configured(scenario: Scenario, model: str, spec: SliceSpec, largest_batch: int) -> Batching:
    folder = scenario.model_repository / check_model_name(model)
    written = read_config(folder / CONFIG_FILE) if (folder / CONFIG_FILE).is_file() else pb.ModelConfig()
    entry = Entry(model, folder, written, backend_of(written, folder))
    config = tuned_entries({model: entry}, spec, cores=None)[0].config
    if entry.backend not in ("python", "ensemble") and not (config.input and config.output):
        # Triton completes such a configuration from the model. The profile shows whether that can batch.
        if not config.max_batch_size and not cannot_batch(config) and largest_batch > 1:
            config.max_batch_size = _COMPLETED_MAX_BATCH
        if config.max_batch_size > 1 and not config.HasField("sequence_batching"):
            config.dynamic_batching.SetInParent()
    _check_config(scenario, config)
    batcher, size = config.dynamic_batching, max(1, config.max_batch_size)
    return Batching(
        size,
        sum(group.count or 1 for group in config.instance_group if not group.passive) or 1,
        batcher.max_queue_delay_microseconds / 1e6,
        tuple(preferred for preferred in batcher.preferred_batch_size if 0 < preferred <= size),
        dynamic=config.HasField("dynamic_batching"),
        ordered=batcher.preserve_ordering,
    )


def _check_config(scenario: Scenario, config: ModelConfig) -> None:
    if config.HasField("ensemble_scheduling"):
        raise BadInput(
            f"'{config.name}' is an ensemble. Its steps work at the same time, which its profile does not "
            f"show. Profile {', '.join(ensemble_members(config))}, and make them workloads that are linked "
            f"by 'after'. Or {_MEASURE}."
        )
    own = [workload for workload in scenario.workloads if workload.model == config.name]
    for feature in _unmodelled(scenario, config, own):
        raise BadInput(
            f"'{config.name}' has {feature}, which the simulator has no model of. Take that out of its "
            f"{CONFIG_FILE}, or {_MEASURE}."
        )


def _unmodelled(scenario: Scenario, config: ModelConfig, workloads: Sequence[Workload]) -> list[str]:
    batcher, groups = config.dynamic_batching, config.instance_group
    policy = batcher.default_queue_policy
    features = {
        "'sequence_batching'": config.HasField("sequence_batching"),
        "a 'response_cache'": config.response_cache.enable,
        "'decoupled' responses": config.model_transaction_policy.decoupled,
        # Under these two, Triton forms no batch ahead of time. Requests then wait beside an idle instance,
        # for up to half a second in 2.51, even if no limit is ever reached.
        "'priority_levels'": batcher.priority_levels,
        "a 'default_queue_policy'": policy.max_queue_size
        or policy.default_timeout_microseconds
        or policy.allow_timeout_override,
        "'allow_ragged_batch' and inputs of unlike lengths": any(t.allow_ragged_batch for t in config.input)
        and len({length for w in workloads for length in lengths_of(w)}) > 1,
        "a 'rate_limiter'": any(group.rate_limiter.resources for group in groups)
        and any("execution_count" in argument for argument in scenario.server.args),
        "an 'instance_group' of several kinds": len({g.kind for g in groups if not g.passive}) > 1,
    }
    return [feature for feature, used in features.items() if used]
