"""Runs in a container before a tuned Triton: `python -m migload.serving.deploy.stage MODELS STAGED SLICE`.

It gives the server the repository that `migload run` would, once the model files are at hand.
"""

import shutil
import sys
from pathlib import Path

from migload.common.errors import MigloadError
from migload.common.progress import report_failure
from migload.gpu.notation import cpu_cores
from migload.models.entries import read_entries
from migload.scenario.layout import SliceSpec
from migload.serving.staging import stage, tuned_entries


def main(models: str, staged: str, slice_json: str) -> None:
    spec = SliceSpec.model_validate_json(slice_json)
    entries = tuned_entries(read_entries(Path(models), spec.models or ()), spec, cpu_cores(spec.slice))
    # The volume outlives a restart of the container.
    shutil.rmtree(staged, ignore_errors=True)
    stage(Path(staged), entries)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except (MigloadError, OSError) as error:
        sys.exit(report_failure(error))
