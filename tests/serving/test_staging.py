"""How a slice's settings change a model's configuration."""

import pytest
from google.protobuf import text_format

from migload.common.errors import BadInput
from migload.models.config import pb
from migload.models.entries import Entry
from migload.scenario.layout import SliceSpec
from migload.serving.staging import tuned_entries

FIXED = 'input { name: "x" dims: 4 }'


def entry(text, backend="onnxruntime", name="m"):
    return Entry(name, None, text_format.Parse(text, pb.ModelConfig()), backend)


def tune(text, cores=None, backend="onnxruntime", **settings):
    return tuned_entries({"m": entry(text, backend)}, SliceSpec(slice="1g", **settings), cores)[0].config


def kinds(config):
    return [(pb.ModelInstanceGroup.Kind.Name(g.kind), g.count, list(g.gpus)) for g in config.instance_group]


def test_on_a_gpu_a_model_cannot_fall_back_to_the_cpu():
    assert kinds(tune("")) == [("KIND_GPU", 1, [])]
    assert kinds(tune("instance_group { count: 2 gpus: 3 }")) == [("KIND_GPU", 2, [])]


def test_a_model_written_for_a_gpu_runs_on_a_cpu_slice():
    assert kinds(tune("instance_group { kind: KIND_GPU count: 2 gpus: 1 }", cores=2)) == [("KIND_CPU", 2, [])]


@pytest.mark.parametrize(
    ("cores", "settings", "threads"),
    [
        (8, {}, "8"),
        (8, {"instances": 2}, "4"),
        (8, {"instances": 2, "servers": 2}, "2"),
        (1, {"instances": 3}, "1"),
        (None, {"instances": 2}, "1"),
    ],
)
def test_threads_share_out_the_slices_cores_and_a_gpu_gets_one(cores, settings, threads):
    assert tune("", cores, **settings).parameters["intra_op_thread_count"].string_value == threads


def test_a_gpu_plans_convolutions_by_heuristic_unless_the_model_chooses():
    key = "cudnn_conv_algo_search"
    own = f'parameters {{ key: "{key}" value {{ string_value: "0" }} }}'
    accelerator = f'gpu_execution_accelerator {{ parameters {{ key: "{key}" value: "DEFAULT" }} }}'
    configs = [tune(""), tune(own), tune(f"optimization {{ execution_accelerators {{ {accelerator} }} }}")]
    found = [config.parameters[key].string_value for config in (*configs, tune("", cores=2))]
    assert found == ["1", "0", "", ""]


def test_a_models_own_thread_count_stays():
    config = tune('parameters { key: "intra_op_thread_count" value { string_value: "3" } }')
    assert config.parameters["intra_op_thread_count"].string_value == "3"


def test_a_lower_batch_limit_drops_what_triton_would_refuse_with_it():
    text = (
        "max_batch_size: 16 dynamic_batching { preferred_batch_size: [2, 8] } model_warmup { batch_size: 16 }"
    )
    config = tune(text, max_batch=4)
    assert (list(config.dynamic_batching.preferred_batch_size), config.model_warmup[0].batch_size) == ([2], 4)


def test_a_sequence_model_keeps_its_scheduler():
    config = tune("max_batch_size: 4 sequence_batching { oldest {} }", backend="python", queue_delay="2ms")
    assert config.WhichOneof("scheduling_choice") == "sequence_batching"
    assert config.sequence_batching.oldest.max_queue_delay_microseconds == 2000


def test_a_batch_limit_on_a_model_with_no_batch_dimension_is_refused_unless_it_is_a_step():
    with pytest.raises(BadInput, match="no batch dimension"):
        tune(FIXED, max_batch=4)
    chain = entry('max_batch_size: 2 ensemble_scheduling { step { model_name: "m" } }', "ensemble", "chain")
    entries = tuned_entries({"chain": chain, "m": entry(FIXED)}, SliceSpec(slice="1g", max_batch=4), None)
    assert [each.config.max_batch_size for each in entries] == [4, 0]
