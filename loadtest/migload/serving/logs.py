"""What a Triton log says of why the server failed."""

import re

from migload.gpu.faults import find_fault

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


def port_taken(log: str) -> bool:
    return any(sign in log for sign in ("already in use", "port is already allocated", "couldn't bind"))


def find_cause(log: str) -> str | None:
    """The first model that failed to load, or else the last error."""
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
