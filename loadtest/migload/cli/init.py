"""`migload init`: a first scenario, with comments."""

import json
import os
import re
import shlex
import textwrap
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import get_args

from migload.common.errors import BadInput, CannotMeasure
from migload.common.text import printable
from migload.common.wording import plural
from migload.load.inputs.advice import UNDECLARED_LINES, lines_to_add, wanted_inputs
from migload.load.inputs.model_info import ModelInfo
from migload.load.protocols.base import Client, load_protocol
from migload.report.blocks import Grid
from migload.report.terminal import print_grids, say, say_path, say_warnings
from migload.run.endpoints import access_with
from migload.scenario.overrides import named_endpoints
from migload.scenario.protocols import DEFAULT_PROTOCOL, PROTOCOLS
from migload.scenario.workload import Api, Workload
from migload.serving.survey import FoundModel, RepositoryContents, survey

SCHEMA_PATH = Path(__file__).parents[1] / "scenario" / "scenario.schema.json"
_MOST_TRIED = 20
_USUAL_REPOSITORY = "model_repository"
_RATE = 10

_HEAD = """\
# yaml-language-server: $schema={schema}
format: 1
duration: 60s                 # the measured time
warmup: 10s                   # the least load before it, which is not measured

workloads:                    # these all run at once; delete those that you do not want
"""
_WORKLOAD = """\
  - model: {model}
    rate: {rate:<20}# a guess: put your own requests a second here
    slo: {{p99: 100ms}}         # a guess: put your own bound here, within which 99% must succeed
"""
_STREAMED = """\
  - model: {model}
    api: {api}
    rate: 1                   # a guess: put your own requests a second here
    prompt_tokens: 256        # or a distribution, or a trace's column; `data: prompts.txt` sends real ones
    output_tokens: 64
    slo:                      # guesses: put your own bounds here
      ttft: {{p99: 1s}}         # time to first token
      tpot: {{p99: 50ms}}       # time per output token
"""
_TEXTS = """\
    api: {api}
    batch: {batch}                  # texts in each request
    prompt_tokens: 128        # of each text; `data` sends real ones
"""
_OWN_SERVERS = """
models:                       # exported to ONNX when missing
  resnet50: {source: resnet50}          # or a Hugging Face name, module:factory, or an .onnx file

layouts:                      # `migload run` takes the first, and `migload compare` all
  laptop: 1cpu
  # whole: 7g.80gb            # `migload layouts` lists what your GPU allows
  # sevenths: 7x1g.10gb
"""
_LAYOUTS = """
# With no layout, `migload run` takes the GPU as it is, or CPU cores where there is none.
# layouts:                    # `migload run` takes the first, and `migload compare` all
#   whole: 7g.80gb            # `migload layouts` lists what your GPU allows
#   sevenths: 7x1g.10gb
#   laptop: 1cpu
"""
_POWER = """
# To add power, give each endpoint its `gpu: 0`, and one of these:
# power: {source: nvml}                                       # migload runs on the GPU's host
# power: {source: dcgm, url: "http://gpu-host:9400/metrics"}  # or on another
"""


def write_first_scenario(host: str | None, repository: Path | None, out: Path) -> None:
    if out.exists() or out.is_symlink():
        raise BadInput(f"{out} already exists, and migload overwrites nothing. Choose another --out.")
    if host and repository:
        raise BadInput("-H names running servers, and --model-repository the models to start. Keep one.")
    beside = (folder / _USUAL_REPOSITORY for folder in (out.parent, Path()))
    text = _HEAD.format(schema=SCHEMA_PATH.as_uri())
    if host:
        text += _from_servers(host)
    elif repository := repository or next((folder for folder in beside if any(folder.glob("[!.]*/"))), None):
        text += _from_repository(repository, out)
    else:
        say(
            f"No models are in a {_USUAL_REPOSITORY} here, so the scenario has the built-in resnet50. "
            "For your own, give --model-repository DIR, or -H HOST:PORT for a running server."
        )
        text += _WORKLOAD.format(model="resnet50", rate=_RATE) + _OWN_SERVERS
    out.parent.mkdir(parents=True, exist_ok=True)
    with out.open("x", encoding="utf-8") as file:
        file.write(text)
    say_path(
        f"Wrote {out}. Its rates and SLOs are guesses. Set your own, then run",
        f"migload run {shlex.quote(str(out))}",
    )


def _from_repository(repository: Path, out: Path) -> str:
    found = survey(repository)
    if not found.models:
        reasons = "".join(f"\n  {name}: {reason}" for name, reason in found.left_out.items())
        raise BadInput(
            f"{repository} holds no model that can be served. Each needs a folder with its versions, like "
            f"NAME/1/model.onnx, which `migload export` makes.{reasons}"
        )
    # If none can be served here, the scenario is for a machine where they can.
    models = {name: model for name, model in found.models.items() if not model.obstacle} or found.models
    _show(repository, found, models)
    # A CPU could not serve all of the built-in models at the usual rate.
    text = "".join(_workload(model.info, 1 if model.exported else _RATE) for model in models.values())
    for name, model in found.models.items():
        if name not in models:
            text += _comment(f"Left out: {model.obstacle}", "  ")
            text += textwrap.indent(textwrap.dedent(_workload(model.info)), "  # ")
    place = os.path.relpath(repository.resolve(), out.parent.resolve())
    text += f"\nmodel_repository: {_scalar(str(repository) if repository.is_absolute() else place)}\n"
    text += "".join(_comment(f"Left out {name}: {reason}") for name, reason in found.left_out.items())
    if exported := [name for name, model in models.items() if model.exported]:
        text += "\nmodels:                       # exported to ONNX when missing, with random weights\n"
        text += "".join(f"  {name}: {name}\n" for name in exported)
    if any(model.obstacle and model.needs_image for model in models.values()):
        text += (
            "\nserver: {launcher: docker}    # NVIDIA's image has more backends than migload's own Triton\n"
        )
    return text + _LAYOUTS


def _show(repository: Path, found: RepositoryContents, models: dict[str, FoundModel]) -> None:
    say(f"{plural(len(models), 'model')} from {repository}:")
    rows = [[name, model.about, _inputs(model.info)] for name, model in models.items()]
    print_grids(Grid(["Model", "Kind", "Inputs"], rows))
    say()
    unserved = {name: model.obstacle for name, model in found.models.items() if name not in models}
    for name, reason in (unserved | found.left_out).items():
        say(f"{name}: {reason}", label="Left out ")
    say_warnings(dict.fromkeys(model.obstacle for model in models.values() if model.obstacle))


def _inputs(model: ModelInfo) -> str:
    tensors = wanted_inputs(Workload(model=model.name, rate=1), model)
    return ", ".join(f"{t.name} {t.datatype} {list(t.dims)}" for t in tensors) or "known once it has loaded"


def _comment(text: str, indent: str = "") -> str:
    lines = textwrap.wrap(
        " ".join(printable(text).split()), 106, break_long_words=False, break_on_hyphens=False
    )
    return "".join(f"{indent}# {line}\n" for line in lines)


def _scalar(text: str) -> str:
    plain = re.fullmatch(r"(?i)(?!(true|false|null)$)([a-z_/]|\.\./)[\w./-]*", text, flags=re.ASCII)
    return text if plain else json.dumps(text, ensure_ascii=False)


def _from_servers(host: str) -> str:
    models: dict[str, ModelInfo] = {}
    endpoints = "\nendpoints:                    # servers that already run\n"
    for endpoint in named_endpoints(host):
        url = endpoint.url
        with closing(
            load_protocol(endpoint.protocol).open_client(url, access_with(endpoint.tls, {}))
        ) as client:
            client.version()
            if not (names := client.ready_models()):
                raise CannotMeasure(
                    f"{url} lists no model as ready. Load one, or write the scenario by hand."
                )
            found = [client.model(name) for name in names]
            if PROTOCOLS[endpoint.protocol].takes_text:
                found = _with_apis(client, found, url)
            models |= dict(zip(names, found, strict=True))
        endpoints += f"  - url: {json.dumps(url)}\n"
        endpoints += f"    protocol: {endpoint.protocol}\n" * (endpoint.protocol != DEFAULT_PROTOCOL)
        endpoints += "    tls: true\n" * bool(endpoint.tls)
    members = {member for model in models.values() for member in model.members}
    return (
        "".join(_workload(model) for name, model in models.items() if name not in members)
        + endpoints
        + _POWER
    )


def _with_apis(client: Client, models: list[ModelInfo], url: str) -> list[ModelInfo]:
    """A list of models does not say what each is for, so each API is tried with a request of one token."""
    if len(models) > _MOST_TRIED:
        raise BadInput(
            f"{url} has {len(models)} models. Name one with `migload run -H {url} --model NAME --rate 1`."
        )

    def tried(model: ModelInfo) -> ModelInfo:
        refusals = []
        for api in (api for api in get_args(Api) if model.api in (None, api)):
            try:
                client.probe(
                    Workload(model=model.name, name=f"{model.name} {api}", rate=1, api=api), model, b"", 60
                )
            except BadInput as error:
                refusals.append(error)
            else:
                return replace(model, api=api)
        raise refusals[0]

    return list(map(tried, models))


def _workload(model: ModelInfo, rate: int = _RATE) -> str:
    name = _scalar(model.name)
    if model.api in ("chat", "completions"):
        return _STREAMED.format(model=name, api=model.api)
    text = _WORKLOAD.format(model=name, rate=rate)
    if model.api:
        return text + _TEXTS.format(api=model.api, batch=8 if model.api == "rerank" else 1)
    if not model.inputs and not model.has_config:
        return f"{text}    # The model does not declare its inputs. Put its own here.\n{UNDECLARED_LINES}\n"
    if model.stateful:
        text += (
            "    sequences: {length: 20, live: 1}    # steps in a sequence, and sequences under way at once\n"
        )
    if any(-1 in info.dims and not info.usual_shape for info in model.inputs.values()):
        text += (
            "    # The model leaves some sizes open, and they set the cost of a request. These are guesses.\n"
        )
    lines = lines_to_add(Workload(model=model.name, rate=1), model)
    return text + (lines + "\n" if "\n" in lines else "")
