"""The value types that scenario keys share."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    ValidationInfo,
    WithJsonSchema,
    model_validator,
)

from migload.common.errors import BadInput, did_you_mean
from migload.common.serialisable import Serialisable
from migload.common.units import (
    format_seconds,
    format_share,
    parse_mhz,
    parse_rate,
    parse_seconds,
    parse_share,
    parse_watts,
)
from migload.common.yaml_files import lower_keys

MAX_RATE = 10_000_000
MAX_SECONDS = 31 * 86400


class UnknownKey(BadInput):
    def __init__(self, key: str, known: list[str]) -> None:
        super().__init__(f"unknown key '{key}'.{did_you_mean(key, known)}")
        self.key, self.known = key, known


def is_stored(info: ValidationInfo) -> bool:
    """The scenario is a result's. It was checked and completed when it ran, and its files may be gone."""
    return bool(info.context and info.context.get("stored"))


class Section(Serialisable):
    """A frozen part of a scenario. Keys are read in any letter case, and unknown ones are refused."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
    )

    TEXT_KEY: ClassVar[str | None] = None
    """The key that is meant when the whole section is written as one text."""

    @classmethod
    def expand(cls, value: Any) -> Any:
        """The full form of a value that the user abbreviated."""
        return {cls.TEXT_KEY: value} if cls.TEXT_KEY and isinstance(value, str) else value

    @model_validator(mode="before")
    @classmethod
    def _read_keys(cls, value: Any) -> Any:
        if isinstance(value, dict):
            value = lower_keys(value)
        value = cls.expand(value)
        if isinstance(value, dict):
            for key in value:
                if key not in cls.model_fields:
                    raise UnknownKey(key, list(cls.model_fields))
        return value


def _beside_scenario(path: Path, info: ValidationInfo) -> Path:
    if is_stored(info):
        return path
    folder: Path = (info.context or {}).get("folder", Path())
    return (folder / path.expanduser()).resolve()


def _located_source(source: Any, info: ValidationInfo) -> Any:
    """A model's source is a path only when it names an ONNX file."""
    is_file = isinstance(source, str) and source.lower().endswith(".onnx")
    return str(_beside_scenario(Path(source), info)) if is_file else source


def is_sif(image: str) -> bool:
    """Whether an image is a file of Apptainer's, and not a name in a registry."""
    return image.lower().endswith(".sif")


def _located_image(image: str, info: ValidationInfo) -> str:
    return str(_beside_scenario(Path(image), info)) if is_sif(image) else image


def _located_folder(name: str, info: ValidationInfo) -> str:
    folder = _beside_scenario(Path(name), info)
    return str(folder) if not is_stored(info) and folder.is_dir() else name


def _share(value: Any, info: ValidationInfo) -> Any:
    return value if is_stored(info) and not isinstance(value, str) else parse_share(value)


def _within_limit(seconds: float) -> float:
    if seconds > MAX_SECONDS:
        raise BadInput(f"{seconds / 86400:,.4g} days is over the limit of 31 days. Shorten it.")
    return seconds


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str | int | float | Path) else value


def _lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise BadInput(f"'{str(value).lower()}' is not a number. Give one.")
    return value


_TEXT_OR_NUMBER = WithJsonSchema({"type": ["string", "number"]})
_AS_DURATION = PlainSerializer(format_seconds, when_used="json")

OneOrMany = BeforeValidator(_as_list)
AnyCase = BeforeValidator(_lower)

# Both kinds of duration are held as seconds. Only the length of a run may leave its unit out.
Seconds = Annotated[
    float, AfterValidator(_within_limit), BeforeValidator(parse_seconds), _AS_DURATION, _TEXT_OR_NUMBER
]
RunSeconds = Annotated[
    float,
    AfterValidator(_within_limit),
    BeforeValidator(partial(parse_seconds, bare_is_seconds=True)),
    _AS_DURATION,
    _TEXT_OR_NUMBER,
]
# A place in a trace, which may be far longer than any run.
Offset = Annotated[float, BeforeValidator(parse_seconds), _AS_DURATION, _TEXT_OR_NUMBER]
Rate = Annotated[float, Field(le=MAX_RATE), BeforeValidator(parse_rate), _TEXT_OR_NUMBER]
Share = Annotated[
    float, BeforeValidator(_share), PlainSerializer(format_share, when_used="json"), _TEXT_OR_NUMBER
]
Watts = Annotated[float, Field(gt=0), BeforeValidator(parse_watts), _TEXT_OR_NUMBER]
Megahertz = Annotated[int, Field(gt=0), BeforeValidator(parse_mhz), _TEXT_OR_NUMBER]
Count = Annotated[int, Field(ge=1, le=1_000_000), BeforeValidator(_not_a_flag)]
Name = Annotated[str, Field(min_length=1, max_length=200)]
ModelSource = Annotated[Name, BeforeValidator(_located_source)]
ImageName = Annotated[str, Field(min_length=1, max_length=4096), AfterValidator(_located_image)]
NameOrFolder = Annotated[str, Field(min_length=1), AfterValidator(_located_folder)]
Names = Annotated[tuple[Name, ...], OneOrMany]
FilePath = Annotated[Path, AfterValidator(_beside_scenario)]
