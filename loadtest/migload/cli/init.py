"""`migload init`: a first scenario, with comments."""

import json
import re
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import get_args

from migload.common.errors import BadInput, CannotMeasure
from migload.load.inputs.advice import UNDECLARED_LINES, lines_to_add
from migload.load.inputs.model_info import ModelInfo
from migload.load.protocols.base import Client, load_protocol
from migload.run.endpoints import access_with
from migload.scenario.overrides import named_endpoints
from migload.scenario.protocols import DEFAULT_PROTOCOL, PROTOCOLS
from migload.scenario.workload import Api, Workload

SCHEMA_PATH = Path(__file__).parents[1] / "scenario" / "scenario.schema.json"
_MOST_TRIED = 20

_HEAD = """\
# yaml-language-server: $schema={schema}
format: 1
duration: 60s                 # the measured time
warmup: 10s                   # the least load before it, which is not measured

workloads:                    # these all run at once; delete those that you do not want
"""
_WORKLOAD = """\
  - model: {model}
    rate: 10                  # requests a second in total: put your own traffic here
    slo: {{p99: 100ms}}         # 99% of the requests must succeed within this: put your own bound here
"""
_STREAMED = """\
  - model: {model}
    api: {api}
    rate: 1                   # requests a second in total: put your own traffic here
    prompt_tokens: 256        # or a distribution, or a trace's column; `data: prompts.txt` sends real ones
    output_tokens: 64
    slo:                      # put your own bounds here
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
_POWER = """
# To add power, give each endpoint its `gpu: 0`, and one of these:
# power: {source: nvml}                                       # migload runs on the GPU's host
# power: {source: dcgm, url: "http://gpu-host:9400/metrics"}  # or on another
"""


def write_first_scenario(host: str | None, out: Path) -> None:
    if out.exists():
        raise BadInput(f"{out} already exists, and migload overwrites nothing. Choose another --out.")
    text = _HEAD.format(schema=SCHEMA_PATH.as_uri())
    text += _from_servers(host) if host else _WORKLOAD.format(model="resnet50") + _OWN_SERVERS
    out.parent.mkdir(parents=True, exist_ok=True)
    with out.open("x", encoding="utf-8") as file:
        file.write(text)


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
        raise BadInput(f"{url} has {len(models)} models. Name one with `migload run -H {url} --model NAME`.")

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


def _workload(model: ModelInfo) -> str:
    plain = re.fullmatch(r"(?i)(?!(true|false|null)$)[a-z_][\w.-]*", model.name, flags=re.ASCII)
    name = model.name if plain else json.dumps(model.name)
    if model.api in ("chat", "completions"):
        return _STREAMED.format(model=name, api=model.api)
    text = _WORKLOAD.format(model=name)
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
