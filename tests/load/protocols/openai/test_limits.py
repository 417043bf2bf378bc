"""What each engine tells of its limits."""

import json

import pytest

from migload.load.protocols.http1.client import HttpReply
from migload.load.protocols.openai.limits import read_limits
from migload.load.protocols.server_limits import Startup

PROPS = {"total_slots": 4, "default_generation_settings": {"n_ctx": 1024}}
SGLANG = """\
server_args=ServerArgs(max_running_requests=None, chunked_prefill_size=8192, disable_radix_cache=True)
max_total_num_tokens=20865, chunked_prefill_size={}, max_prefill_tokens=16384, max_running_requests=33, \
context_len=4096, available_gpu_mem=1.22 GB
"""


def told(owner, page=None, command=(), log=""):
    body = page if isinstance(page, str) else json.dumps(page)
    reply = HttpReply(200, {}, body.encode()) if page is not None else None
    return read_limits(owner, lambda path: reply, Startup("\n".join(command), log)).model_dump(
        exclude_none=True
    )


def test_a_real_log_of_vllm(shared_data):
    assert told(None, log=(shared_data / "blis" / "vllm-0.11-startup-lines.log").read_text()) == {
        "engine": "vllm",
        "max_batch": 32,
        "max_batch_tokens": 64,
        "kv_tokens": 44_640,
        "kv_pool": "shared",
        "max_request_tokens": 8192,
        "steps_ahead": 0,
    }


@pytest.mark.parametrize(("label", "tokens"), [("", 44_640), (',kv_cache_size_tokens="9000"', 9000)])
def test_the_metric_of_a_vllm_that_already_ran(label, tokens):
    line = (
        'vllm:cache_config_info{block_size="16",enable_prefix_caching="False",num_gpu_blocks="2790"%s} 1.0\n'
    )
    limits = told("vllm", line % label)
    assert limits == {"engine": "vllm", "kv_tokens": tokens, "kv_pool": "shared", "prefix_cache": False}
    assert "kv_tokens" not in told("vllm", 2 * (line % label))


@pytest.mark.parametrize(("chunk", "budget"), [(2048, 2048), (-1, 16384)])
def test_sglang_counts_as_it_settled_and_not_as_it_was_asked(chunk, budget):
    limits = told("sglang", log=SGLANG.format(chunk))
    assert (limits["max_batch"], limits["max_batch_tokens"], limits["kv_tokens"]) == (33, budget, 20865)
    assert (limits["max_request_tokens"], limits["prefix_cache"]) == (4096, False)


@pytest.mark.parametrize(
    ("command", "log", "expected"),
    [
        (["-np", "4"], "", ("split", 4096, 2048, True)),
        (["-np", "4", "-kvu", "-b", "256", "--no-cache-prompt"], "", ("shared", 1024, 256, False)),
        (["LLAMA_ARG_KV_UNIFIED=1", "LLAMA_ARG_BATCH=64", "-ub", "32"], "", ("shared", 1024, 64, True)),
        (["LLAMA_ARG_KV_UNIFIED=1", "--no-kv-unified"], "", ("split", 4096, 2048, True)),
        (["-c", "1024"], "using n_parallel = 4 and kv_unified = true", ("shared", 1024, 2048, True)),
        (["--embeddings"], "setting n_batch = n_ubatch = 512 to avoid", ("split", 4096, 512, True)),
        ([], "", (None, None, None, None)),
    ],
)
def test_the_pool_of_llama_cpp(command, log, expected):
    limits = told("llamacpp", PROPS, command, log)
    assert (limits["max_batch"], limits["max_request_tokens"]) == (4, 1024)
    assert tuple(map(limits.get, ("kv_pool", "kv_tokens", "max_batch_tokens", "prefix_cache"))) == expected


@pytest.mark.parametrize("owner", ["llamacpp", "vllm", "sglang", "tei", "someone", None])
@pytest.mark.parametrize("page", [None, [], "<html>", {"total_slots": -1, "default_generation_settings": 3}])
def test_a_strange_page_gives_no_number(owner, page):
    assert told(owner, page, ["server"]).keys() <= {"engine", "kv_pool", "steps_ahead"}


@pytest.mark.parametrize(
    ("args", "sequences"), [("{'port': 1}", 256), ("{'max_num_batched_tokens': 2048}", None)]
)
def test_the_usual_sequences_of_vllm_follow_only_from_a_budget_that_it_chose(args, sequences):
    log = f"non-default args: {args}\nChunked prefill is enabled with max_num_batched_tokens=2048."
    assert told("vllm", log=log).get("max_batch") == sequences


def test_llama_cpp_knows_what_its_host_keeps_only_once_it_has_kept_a_prompt():
    line = "- cache state: {} prompts, 0.000 MiB (limits: 8192.000 MiB, 4096 tokens, {} est)\n"
    logs = [
        line.format(0, 2**33),
        line.format(0, 2**33) + line.format(1, 1046990),
        "prompt cache is disabled",
    ]
    assert [told("llamacpp", PROPS, ["-np"], log).get("host_cache_tokens") for log in logs] == [
        None,
        1046990,
        0,
    ]
