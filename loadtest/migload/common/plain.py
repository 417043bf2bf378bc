"""Dataclasses to and from what MessagePack carries, for a process that does without pydantic."""

from dataclasses import fields, is_dataclass
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

T = TypeVar("T")


def to_plain(value: Any) -> Any:
    """Unlike `asdict`, it does not copy a list of a million payloads one by one."""
    if is_dataclass(value):
        return {field.name: to_plain(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, list) and value and is_dataclass(value[0]):
        return list(map(to_plain, value))
    return value


def from_plain(kind: type[T], content: dict[str, Any]) -> T:
    hints = get_type_hints(kind)
    return kind(**{name: _restored(hints[name], value) for name, value in content.items()})


def _restored(hint: Any, value: Any) -> Any:
    origin, inner = get_origin(hint), get_args(hint)
    if value is None:
        return None
    if type(None) in inner and origin is not tuple:
        return _restored(inner[0], value)
    if isinstance(hint, type) and is_dataclass(hint):
        return from_plain(hint, value)
    if origin is dict:
        return {key: _restored(inner[1], item) for key, item in value.items()}
    if origin is list and (is_dataclass(inner[0]) or get_origin(inner[0])):
        return [_restored(inner[0], item) for item in value]
    return tuple(value) if origin is tuple else value
