"""Checks for the optional parts of an installation."""

import json
import shlex
import sys
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import unquote, urlsplit

from migload.common.errors import CannotMeasure

PLANNING = ("numba", "scipy")
_EXTRA_OF = {"onnxruntime": "cpu", **dict.fromkeys(PLANNING, "plan")}


def require(purpose: str, *modules: str) -> None:
    """Stop, naming the extras to install, unless every module is there. It imports none of them."""
    missing = [module for module in modules if find_spec(module) is None]
    if not missing:
        return
    extras = sorted({_EXTRA_OF.get(module, "export") for module in missing})
    on_gpu = ", or on a machine with a GPU `gpu` in place of `cpu`" if "cpu" in extras else ""
    raise CannotMeasure(
        f"{purpose} needs {', '.join(missing)}. Install the extra `{','.join(extras)}`{on_gpu}. "
        + _how_to_install(f"[{','.join(extras)}]")
    )


def _how_to_install(extras: str) -> str:
    """Into this Python, from where migload itself came, which pip records (PEP 610)."""
    from importlib.metadata import distribution

    pip = [sys.executable, "-m", "pip", "install"]
    origin = json.loads(distribution("migload").read_text("direct_url.json") or "{}")
    url = urlsplit(origin.get("url", ""))
    if checkout := origin.get("vcs_info"):
        source = [f"migload{extras} @ {checkout['vcs']}+{origin['url']}@{checkout['commit_id']}"]
    elif url.netloc:
        source = [f"migload{extras} @ {origin['url']}"]
    elif url.path and Path(unquote(url.path)).exists():
        source = [
            *["--editable"] * origin.get("dir_info", {}).get("editable", False),
            unquote(url.path) + extras,
        ]
    else:
        return f"In a clone of migload, run: {shlex.join([*pip, f'.{extras}'])}"
    return f"Run: {shlex.join([*pip, *source])}"
