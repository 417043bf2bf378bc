"""Checks for the optional parts of an installation."""

from importlib.util import find_spec

from migload.common.errors import CannotMeasure


def require(purpose: str, *modules: str) -> None:
    """Stop, naming the extras to install, unless every module is there. It imports none of them."""
    missing = [module for module in modules if find_spec(module) is None]
    if not missing:
        return
    extras = sorted({"cpu" if module == "onnxruntime" else "export" for module in missing})
    on_gpu = " On a machine with a GPU, install `gpu` in place of `cpu`." if "cpu" in extras else ""
    raise CannotMeasure(
        f"{purpose} needs {', '.join(missing)}. Install the extra `{','.join(extras)}`: "
        f'in a clone of migload, run pip install ".[{",".join(extras)}]".{on_gpu}'
    )
