"""The work of the export process: each spec that it is sent becomes a graph in a folder, and a stamp."""

import gc
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

from migload.common.errors import BadInput, CannotMeasure, MigloadError
from migload.models.signature import parse_inputs
from migload.models.stamp import Stamp, recipe_of
from migload.scenario.servers import ModelSpec
from migload.scenario.sources import Kind, hub_source, source_kind


def convert(spec: ModelSpec, folder: Path) -> Stamp:
    if source_kind(spec.source) is Kind.ONNX:
        from migload.models.graphs import import_graph

        return import_graph(Path(spec.source), parse_inputs(spec.inputs), folder, fp16=spec.fp16)
    from migload.models.torch_export import export_module

    return export_module(spec, folder)


def explain(error: Exception, spec: ModelSpec) -> MigloadError:
    if isinstance(error, MigloadError):
        return error
    if isinstance(error, OSError):
        return CannotMeasure(f"{error}. Fix that and try again.")
    # torch wraps the real cause in pages of advice.
    cause: BaseException = error
    while cause.__cause__:
        cause = cause.__cause__
    own = [
        f" (at {frame.filename}, line {frame.lineno})"
        for frame in traceback.extract_tb(cause.__traceback__)
        if Path(frame.filename).is_relative_to(spec.folder) and "site-packages" not in frame.filename
    ]
    summary = next(iter(str(cause).strip().splitlines()), "")[:600]
    if "DataDependent" in type(cause).__name__:
        summary = "it branches on a tensor's value, which a graph cannot do without torch.where or torch.cond"
    place = own[-1] if own and source_kind(spec.source) is Kind.FACTORY else ""
    return BadInput(f"{type(cause).__name__}: {summary}{place}\nFix that, or choose another source.")


def work(connection: Connection) -> None:
    # Importing torch and tracing make millions of objects, which the collector would keep walking.
    gc.set_threshold(200_000, 20, 20)
    while True:
        spec, folder = connection.recv()
        try:
            stamp = convert(spec, folder)
        except Exception as error:
            raise explain(error, spec) from None
        connection.send(stamp.model_copy(update={"recipe": recipe_of(spec), "processor": hub_source(spec)}))
        gc.collect()
