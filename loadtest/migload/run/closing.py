"""From the end of the load to a run folder that is whole."""

from contextlib import nullcontext
from pathlib import Path

from migload.common.errors import CannotMeasure
from migload.common.files import write_document
from migload.common.signals import shielded
from migload.results.folder import MANIFEST_NAME, Run, finish_run
from migload.results.manifest import Manifest


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, once the partial run has been saved."""

    def __init__(self, run: Run) -> None:
        self.run = run


def conclude(folder: Path, manifest: Manifest, *, report: bool) -> Run:
    """Summarise a run that has just ended. If that fails, its records are still there."""
    try:
        with nullcontext() if manifest.complete else shielded():
            write_document(folder / MANIFEST_NAME, manifest)
            run = finish_run(folder, manifest)
            if report:
                _write_reports(run)
    except OSError as error:
        raise CannotMeasure(
            f"Cannot write to {folder}: {error.strerror}. The records so far are kept. "
            f"Free some space, then run: migload report {folder}"
        ) from error
    return run


def _write_reports(run: Run) -> None:
    from migload.report.run import write_run_report

    if run.scenario.profile and run.summary.complete and run.manifest.origin.kind != "simulated":
        from migload.planning.prediction import save_prediction

        save_prediction(run)
    write_run_report(run)
