"""The scenario's JSON Schema, for editors. `make schema` writes it to `scenario.schema.json`."""

import ast
import inspect
import json
from itertools import pairwise
from typing import Any

from migload.scenario.fields import Section
from migload.scenario.schema import Scenario

_TEXT = {"type": "string"}
_SCALAR = {"type": ["string", "number"]}


def _ref(name: str) -> dict[str, str]:
    return {"$ref": f"#/$defs/{name}"}


_SLICES = {
    "anyOf": [_TEXT, _ref("SliceSpec"), {"type": "array", "items": {"anyOf": [_TEXT, _ref("SliceSpec")]}}]
}

# What each section's `expand` accepts besides the full form.
_SHORT_FORMS: dict[str, list[dict[str, Any]]] = {
    "Arrivals": [{"enum": ["poisson", "constant"]}],
    "Check": [{"const": True}],
    "Endpoint": [_TEXT],
    "Header": [_SCALAR],
    "Layout": [_SLICES, _ref("GpuGroup")],
    "Length": [{"type": "integer"}],
    "ModelSpec": [_TEXT],
    "PowerSpec": [_TEXT],
    "Think": [_SCALAR],
    "Tls": [{"type": "boolean"}],
    "TokenLength": [{"type": "integer"}],
    "Trace": [_TEXT],
    "Turns": [{"type": "integer"}, {"const": "all"}],
}


def json_schema() -> dict[str, Any]:
    schema: dict[str, Any] = _loosened(Scenario.model_json_schema())
    sections = schema["$defs"]
    kinds: list[type[Section]] = [Section]
    for kind in kinds:
        kinds += kind.__subclasses__()
        if own := schema if kind is Scenario else sections.get(kind.__name__):
            for name, text in _field_docs(kind).items():
                if key := own.get("properties", {}).get(name):
                    key["description"] = text
    sections["GpuGroup"]["properties"]["slices"] = _SLICES
    sections["Workload"]["properties"]["version"] = _SCALAR
    for name, forms in _SHORT_FORMS.items():
        sections[name] = {"anyOf": [sections[name], *forms]}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "migload scenario"} | schema


def _field_docs(kind: type[Section]) -> dict[str, str]:
    """pydantic's `use_attribute_docstrings` would parse the source in every command."""
    docs = {}
    for base in reversed(kind.__mro__[: kind.__mro__.index(Section)]):
        (definition,) = ast.parse(inspect.getsource(base)).body
        for statements in pairwise(ast.iter_child_nodes(definition)):
            match statements:
                case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                    docs[name] = inspect.cleandoc(text)
    return docs


def _loosened(node: Any) -> Any:
    """A list of plain values may be one value. Defaults go, since they are held in other units than typed."""
    if isinstance(node, list):
        return [_loosened(item) for item in node]
    if not isinstance(node, dict):
        return node
    node = {
        key: _loosened(value)
        for key, value in node.items()
        if key not in ("title", "default", "gt", "ge", "le")
    }
    if node.get("type") == "array" and "$ref" not in node.get("items", {"$ref": ""}):
        return {"anyOf": [node, node["items"]]}
    return node


if __name__ == "__main__":
    print(json.dumps(json_schema(), indent=1))
