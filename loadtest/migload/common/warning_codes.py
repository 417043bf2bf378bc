"""Codes for the warnings that a study acts on, so that it never has to read their wording."""

import re
from collections.abc import Iterable
from enum import StrEnum
from typing import Any, Self

from pydantic import Field, model_validator

from migload.common.files import Record


class WarningCode(StrEnum):
    CPU_STEAL = "cpu_steal"
    SHARED_GPU = "shared_gpu"
    POWER_THROTTLE = "power_throttle"
    THERMAL_THROTTLE = "thermal_throttle"
    HARDWARE_THROTTLE = "hardware_throttle"


# A file with no `warning_codes` holds these warnings in exactly this wording.
_UNCODED = {
    WarningCode.CPU_STEAL: r"The hypervisor withheld over \d+% ",
    WarningCode.POWER_THROTTLE: r"\S+ was throttled by its power limit for ",
    WarningCode.THERMAL_THROTTLE: r"\S+ was throttled by heat for ",
    WarningCode.HARDWARE_THROTTLE: r"\S+ was throttled by a hardware slowdown for ",
}


class CodedWarning(str):
    code: WarningCode

    @classmethod
    def of(cls, code: WarningCode, text: str) -> Self:
        warning = cls(text)
        warning.code = code
        return warning


class Warned(Record):
    """A stored value with warnings."""

    warnings: list[str] = Field(default_factory=list)
    warning_codes: list[str] = Field(default_factory=list)
    """The codes of those warnings that have one."""

    def warn(self, warnings: Iterable[str]) -> None:
        for warning in warnings:
            if warning not in self.warnings:
                self.warnings.append(str(warning))
            if isinstance(warning, CodedWarning) and warning.code not in self.warning_codes:
                self.warning_codes.append(warning.code.value)

    @model_validator(mode="before")
    @classmethod
    def _add_missing_codes(cls, content: Any) -> Any:
        if not isinstance(content, dict) or "warning_codes" in content:
            return content
        texts = content.get("warnings")
        texts = list(map(str, texts)) if isinstance(texts, list) else []
        codes = [code.value for code, start in _UNCODED.items() if any(re.match(start, t) for t in texts)]
        return content | {"warning_codes": codes}
