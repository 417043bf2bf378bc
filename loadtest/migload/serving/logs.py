"""What a server's log says of why it failed."""

import re

from migload.gpu.faults import GpuFault, find_fault

_PREFIX = re.compile(r'^[IWEF]\d{4} [\d:.]+ +\d+ [\w.]+:\d+\] "?|"$')
_LOAD_FAILURE = re.compile(
    r"failed to load '(?P<model>.+?)' version \d+: (?P<cause>.*)"
    r"|Poll failed for model directory '(?P<folder>.+?)': (?P<reason>.*)"
)
# Triton logs these on every machine without a driver, so they explain only a model that found no GPU.
_NOISE = re.compile(
    "CUDA driver version is insufficient|pinned system memory|CudaDriverHelper|CUDA memory pool"
)
_NO_GPU = re.compile("no GPUs are available|fell back to the CPU")

_COLOURS = re.compile(r"\x1b\[[\d;]*m")
# vLLM puts its process's name, and then a level, a time and a place, before each line of a stack.
_VLLM_PREFIX = re.compile(r"^(\([\w -]+ pid=\d+\) )?([A-Z]+ \d\d-\d\d [\d:]+ \[[\w./]+:\d+\] )?")
_EXCEPTION = re.compile(r"[\w.]*(Error|Exception)(: .*)?$")
_ERROR = re.compile(r"(?i:\b(error|fatal|failed|panicked|invalid|unrecognized|unknown argument)\b)| E ")
_CHATTER = re.compile(r"(?i)^\W*(\S+ +){0,2}?(info|warn|warning|debug|[IWD])\b")
_MOST_LINES = 3

_MIG_UUID = re.compile(r"invalid literal for int\(\) with base 10: \\?'(MIG|GPU)-")
_NO_FILE = re.compile("(?i)no such file|does not exist")


def port_taken(log: str) -> bool:
    return any(sign in log for sign in ("already in use", "port is already allocated", "couldn't bind"))


def find_cause(log: str) -> str | None:
    """For Triton: the first model that failed to load, or else the last error."""
    lines = [line for line in log.splitlines() if line.strip() and not _NOISE.search(line)]
    for line in lines:
        if failure := _LOAD_FAILURE.search(_message(line)):
            cause = re.sub(
                r"^(Internal|Invalid argument|Not found): ", "", failure["cause"] or failure["reason"]
            )
            return f"'{failure['model'] or failure['folder']}' did not load: {cause}{_advice(cause, log)}"
    errors = [line for line in lines if re.match(r"[EF]\d{4} ", line)]
    unformatted = [line for line in lines if re.search(r"(?i)^signal \(|error|unrecognized|invalid", line)]
    unformatted = [line for line in unformatted if not re.match(r"[IW]\d{4} |[|+\s]", line)]
    return (
        f"the last error it logged was: {_message(found[-1])}" if (found := errors or unformatted) else None
    )


def _advice(cause: str, log: str) -> str:
    """Why a model found no GPU is told earlier in the log, by Triton or by ONNX Runtime."""
    no_gpu = _NO_GPU.search(cause)
    if fault := find_fault(log if no_gpu else cause):
        return f". {fault.value}"
    return ". CUDA cannot use the slice: run `migload doctor`." if no_gpu else ""


def _message(line: str) -> str:
    """A log line without its time stamp, its JSON escapes and any Python stack."""
    text = _PREFIX.sub("", line).split("\\n\\nAt:")[0]
    return text.replace("\\n", " ").replace('\\"', '"').strip()[:1000]


def command_cause(log: str, *, in_container: bool) -> str | None:
    """For other servers: the last errors, or else the last lines, with the fix where that is known."""
    lines = [_VLLM_PREFIX.sub("", line).rstrip() for line in _COLOURS.sub("", log).splitlines()]
    lines = [line for line in lines if line]
    errors = [line for line in lines if _ERROR.search(line) and line[0] != " " and not _CHATTER.match(line)]
    # A server of several processes ends with "see the root cause above", so more than the last is needed.
    found = list(dict.fromkeys([line for line in lines if _EXCEPTION.match(line)] or errors or lines))
    if not found:
        return None
    shown = found if len(found) <= _MOST_LINES else [found[0], *found[1 - _MOST_LINES :]]
    if not errors and not _EXCEPTION.match(found[0]):
        shown = lines[-_MOST_LINES:]
    quoted = "".join(f"\n  {line.strip()[:500]}" for line in shown)
    advice = _command_advice(log, "\n".join(found), in_container=in_container)
    return f"its log says{quoted}" + (f"\n{advice}" if advice else "")


def _command_advice(log: str, errors: str, *, in_container: bool) -> str | None:
    if _MIG_UUID.search(log):
        return (
            "This server cannot read a UUID in CUDA_VISIBLE_DEVICES, as vLLM up to 0.20 could not. "
            "Upgrade it, or give it an 'image': a container sees its slice without that variable."
        )
    fault = find_fault(errors)
    if fault is GpuFault.NO_MEMORY:
        return (
            "The model and its cache do not fit. Choose a larger slice or a shorter context, and give each "
            "server that shares a slice only its part of the memory."
        )
    if fault in (GpuFault.OLD_DRIVER, GpuFault.NO_KERNEL, GpuFault.BUSY):
        return str(fault.value)
    if in_container and _NO_FILE.search(errors):
        return "A container sees only those of your files that are under the model's 'mounts'."
    return None
