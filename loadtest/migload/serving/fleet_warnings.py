"""What makes the figures of servers on a GPU say less about that GPU than they seem to."""

import json
import re
from collections.abc import Iterator, Sequence

from migload.common.processes import usable_cpus
from migload.common.wording import listing, plural
from migload.models.config import ONNX_BACKEND, pb
from migload.serving.server import Server

# The embedded backend logs the first. The native one passes on ONNX Runtime's own log, which names
# nodes only when it is verbose.
_OWN_NODES = re.compile(r"^migload\.cpu_nodes (\{.*\})$", re.MULTILINE)
_NO_KERNEL = re.compile(r"CUDA kernel not (?:found|supported).*? Op type: (\S+) node name: ?(\S*)")
_COPIES = re.compile(r"\d+ Memcpy nodes are added to the graph")

# ONNX Runtime has CUDA kernels for these. It keeps them on the CPU on purpose where they work out shapes.
_SHAPE_OPS = re.compile(
    "Add|And|Cast|Ceil|Concat|ConstantOfShape|Div|Equal|Expand|Floor|Gather|Greater|Identity|Less|Max|Min|Mod"
    "|Mul|Neg|Not|Range|ReduceProd|Reshape|Shape|Size|Slice|Split|Sqrt|Squeeze|Sub|Unsqueeze|Where"
)


def gpu_warnings(servers: Sequence[Server], generators: int) -> list[str]:
    warnings = [warning for server in servers for warning in _of_server(server)]
    # A server spins on a core while it waits for the GPU.
    if len(servers) + generators > (cores := len(usable_cpus())):
        warnings.append(
            f"{plural(len(servers), 'server')} and {plural(generators, 'load generator')} share "
            f"{plural(cores, 'core')}, so the CPU may give out before the GPU, and sooner for layouts with "
            "more servers. Use a host with more cores, or fewer servers."
        )
    return list(dict.fromkeys(warnings))


def _of_server(server: Server) -> Iterator[str]:
    for entry in server.recipe.entries:
        groups = entry.config.instance_group
        on_gpu = sum(g.count or 1 for g in groups if g.kind != pb.ModelInstanceGroup.KIND_CPU)
        if entry.name in server.models and groups and not on_gpu:
            yield (
                f"'{entry.name}' is on a GPU slice, but its config.pbtxt says KIND_CPU, so its figures are "
                "the CPU's. Remove that to run it on the GPU."
            )
        if (
            on_gpu > 1
            and entry.backend == ONNX_BACKEND
            and server.backend == "embedded"
            and server.where.sharing != "mps"
        ):
            yield (
                f"The embedded Triton runs each instance of '{entry.name}' as a process, so they take turns "
                "on the GPU, where NVIDIA's backend would overlap them. Use `server: {launcher: docker}`."
            )
    yield from fallback_warnings(server.recipe.log.read_text(errors="replace"), server.models)


def fallback_warnings(log: str, models: Sequence[str]) -> Iterator[str]:
    """The parts of graphs that a server's log shows to run on the CPU."""
    reports = [json.loads(line) for line in _OWN_NODES.findall(log)]
    some_model = " or ".join(f"'{name}'" for name in models)
    placed = {f"'{report['model']}'": report["nodes"] for report in reports} or {
        some_model: _NO_KERNEL.findall(log)
    }
    for model, nodes in placed.items():
        names = dict.fromkeys(f"{op} '{name}'" for op, name in nodes if not _SHAPE_OPS.fullmatch(op))
        if names:
            yield (
                f"Part of {model} runs on the CPU, as the GPU has no kernel for {listing(list(names), 8)}. "
                "That costs CPU time and copies. Export it again with opset 18, or without those operators."
            )
    if not reports and not placed[some_model] and _COPIES.search(log):
        yield (
            f"ONNX Runtime copies tensors of {some_model} between the GPU and the CPU, so part of it may run "
            "on the CPU. To have the nodes named, run once with `server: {args: [--log-verbose=1]}`."
        )
