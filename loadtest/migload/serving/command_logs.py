"""What the log of a server other than Triton says of why it failed."""

import re

from migload.gpu.faults import GpuFault, find_fault

_COLOURS = re.compile(r"\x1b\[[\d;]*m")
# vLLM puts its process's name, and then a level, a time and a place, before each line of a stack.
_PREFIX = re.compile(r"^(\([\w -]+ pid=\d+\) )?([A-Z]+ \d\d-\d\d [\d:]+ \[[\w./]+:\d+\] )?")
_EXCEPTION = re.compile(r"[\w.]*(Error|Exception)(: .*)?$")
_ERROR = re.compile(r"(?i:\b(error|fatal|failed|panicked|invalid|unrecognized|unknown argument)\b)| E ")
_CHATTER = re.compile(r"(?i)^\W*(\S+ +){0,2}?(info|warn|warning|debug|[IWD])\b")
_MOST_LINES = 3

_MIG_UUID = re.compile(r"invalid literal for int\(\) with base 10: \\?'(MIG|GPU)-")
_NO_FILE = re.compile("(?i)no such file|does not exist")


def command_cause(log: str, *, in_container: bool) -> str | None:
    """The last errors, or else the last lines, with the fix where that is known."""
    lines = [_PREFIX.sub("", line).rstrip() for line in _COLOURS.sub("", log).splitlines()]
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
    advice = _advice(log, "\n".join(found), in_container=in_container)
    return f"its log says{quoted}" + (f"\n{advice}" if advice else "")


def _advice(log: str, errors: str, *, in_container: bool) -> str | None:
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
