"""migload's options on Locust's command line and in its web form."""

import argparse
from typing import Any

from migload.swarm.ports import settle_ports

# Text options, and whether the web form shows each. What writes files or changes GPUs stays out of it.
_TEXT = {
    "scenario": ("FILE", True, "The scenario. With neither this nor --model, the demo runs."),
    "layout": ("NAME", True, "One of the scenario's layouts. Default: the first."),
    "model": ("NAME", True, "The model to load, with --rate. With a scenario, keep only its workloads."),
    "rate": ("RPS", True, "Requests a second in total, however many users or workers."),
    "slo": ("BOUNDS", True, "Such as p99=50ms or p50=20ms,p99=50ms."),
    "shape": ("NAME:SIZES", True, "Sizes for open dimensions, such as input_ids:128."),
    "warmup": ("TIME", True, "Load that is not measured, before -t begins. Default: 5s."),
    "seed": ("N", False, "The seed of arrivals and inputs."),
    "transport": ("NAME", False, "direct or grpcio. Default: direct where it can be used."),
    "devices": ("LIST", False, "The GPUs to use, by index or UUID."),
    "out": ("DIR", False, "The result folder. Default: a new one under results/."),
    "emulate": ("PROFILE", False, "Hold each batch for its profiled time; needs no GPU."),
    "until_conclusive": ("TIME", False, "Run until the verdict is conclusive, for at most this long."),
}
_SWITCHES = {
    "yes": "Change GPU settings. Locust cannot ask, so a layout that changes any needs this.",
    "dry_run": "Show what would change on the GPUs, and stop.",
    "require_conclusive": "Exit with 4 if the verdict is not conclusive.",
}


def add_options(parser: Any) -> None:
    def add(name: str, text: str, in_form: bool, **how: Any) -> None:
        flag = f"--{name.replace('_', '-')}"
        parser.add_argument(flag, help=f"migload: {text}", include_in_web_ui=in_form, **how)

    for name, (metavar, in_form, text) in _TEXT.items():
        add(name, text, in_form, metavar=metavar, default="")
    add("rate_scale", "Multiply every rate, also during a run.", True, metavar="X", type=float, default=1.0)
    for name, text in _SWITCHES.items():
        add(name, text, False, action="store_true")

    # Locust binds its ports before any event shows us the options, so they are mended as they are parsed.
    parse = parser.parse_args
    parser.parse_args = lambda *args, **keywords: settle_ports(parse(*args, **keywords))


def run_flags(options: argparse.Namespace, host: str | None, run_time: str | None) -> dict[str, Any]:
    """The fields of `migload.run.flags.RunFlags`."""
    flags = {name: getattr(options, name) for name in (*_TEXT, *_SWITCHES)} | {
        "host": host,
        "duration": run_time,
    }
    return {name: value for name, value in flags.items() if value} | {"rate_scale": options.rate_scale}
