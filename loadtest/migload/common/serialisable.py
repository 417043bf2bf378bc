"""The base of every pydantic model that migload writes out."""

from typing import Any

from pydantic import BaseModel, ConfigDict

from migload.common.signals import shielded


class Serialisable(BaseModel):
    """Ctrl-C waits for the end of a dump. In a serialiser of ours, pydantic would make an error of it."""

    # A command uses few of the models, so each is built on first use.
    model_config = ConfigDict(defer_build=True)

    def model_dump(self, **options: Any) -> dict[str, Any]:
        with shielded():
            return super().model_dump(**options)

    def model_dump_json(self, **options: Any) -> str:
        with shielded():
            return super().model_dump_json(**options)
