"""Where a key belongs, for one that was written in another part of the scenario."""

from collections.abc import Iterator
from typing import Any, get_args

from migload.scenario.fields import Section, UnknownKey
from migload.scenario.schema import Scenario
from migload.scenario.slo import Slo, is_slo_key


def misplaced(error: UnknownKey) -> str | None:
    """None if no part has such a key, or if this one has its singular or plural."""
    homes = dict.fromkeys(_homes(error.key, Scenario, "at the top level"))
    if not homes or {error.key + "s", error.key.removesuffix("s")} & set(error.known):
        return None
    return f"unknown key '{error.key}' here. It belongs {' or '.join(homes)}."


def _homes(key: str, annotation: Any, place: str) -> Iterator[str]:
    if annotation is Slo:
        yield from [place] * is_slo_key(key)
    elif isinstance(annotation, type) and issubclass(annotation, Section):
        yield from [place] * (key in annotation.model_fields)
        for name, field in annotation.model_fields.items():
            yield from _homes(key, field.annotation, f"under '{name}'")
    else:
        for argument in get_args(annotation):
            yield from _homes(key, argument, place)
