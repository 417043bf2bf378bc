"""The run folder."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from migload.common.errors import BadInput
from migload.common.files import SCENARIO_FILE, locked, read_document, write_atomically, write_document
from migload.common.yaml_files import dump_yaml
from migload.results.collect import Collector
from migload.results.manifest import Manifest
from migload.results.records import Records
from migload.results.storage import LOG_NAME, PARQUET_NAME, read_records, seal_log, write_records
from migload.results.summary import Summary
from migload.results.timeline import Timeline
from migload.scenario.files import stored_scenario
from migload.scenario.schema import Scenario

MANIFEST_NAME = "run.json"
PREDICTION_FILE = "predicted.json"


@dataclass(frozen=True)
class Run:
    """A finished run."""

    folder: Path
    manifest: Manifest
    summary: Summary
    timeline: Timeline

    @cached_property
    def scenario(self) -> Scenario:
        return stored_scenario(self.manifest.scenario)

    def records(self) -> Records:
        """Every request, warm-up included."""
        return read_records(self.folder, self.manifest)

    def measured(self, workload: str | None = None) -> Records:
        """Those of the measured time, of all workloads or of one."""
        records, names = self.records().between(*self.summary.window_s), list(self.summary.workloads)
        return records.take(records.workload == names.index(workload)) if workload else records

    def add_warning(self, warning: str) -> None:
        for name, document in ((MANIFEST_NAME, self.manifest), ("summary.json", self.summary)):
            document.warn([warning])
            write_document(self.folder / name, document)

    def prediction(self) -> Summary | None:
        """What the simulator expected of this run, if its scenario names a profile."""
        path = self.folder / PREDICTION_FILE
        return read_document(path, Summary) if path.exists() else None


def begin_run(folder: Path, manifest: Manifest) -> None:
    """Write what makes a folder a run, so that a crash from here on leaves one that can be rebuilt."""
    folder.mkdir(parents=True, exist_ok=True)
    write_atomically(folder / SCENARIO_FILE, dump_yaml(manifest.scenario))
    write_document(folder / MANIFEST_NAME, manifest)


def save_run(folder: Path, manifest: Manifest, records: Records) -> Run:
    """Store a run whose records are in memory, such as a simulated one."""
    begin_run(folder, manifest)
    write_records(folder, manifest, [records])
    return _collect(folder, manifest, records)


def finish_run(folder: Path, manifest: Manifest) -> Run:
    """Seal the logs, and compute the summary and the timeline from what is on disk."""
    from migload.results.power_file import seal_power

    if not (folder / PARQUET_NAME).exists() and not manifest.complete:
        (folder / LOG_NAME).touch()
    seal_log(folder, manifest)
    seal_power(folder, manifest, stored_scenario(manifest.scenario).power)
    return _collect(folder, manifest, read_records(folder, manifest))


def rebuild_run(folder: Path) -> Run:
    manifest_path = _manifest_path(folder)
    # When Locust alone is killed, its supervisor is still closing the run for a few seconds.
    with locked(folder, wait_s=15):
        return finish_run(folder, read_document(manifest_path, Manifest))


def open_run(folder: str | os.PathLike[str]) -> Run:
    """Open a run folder. One that a crash left unfinished is rebuilt from its records."""
    folder = Path(folder)
    manifest = read_document(_manifest_path(folder), Manifest)
    summary_path, timeline_path = folder / "summary.json", folder / "timeline.json"
    if not (summary_path.exists() and timeline_path.exists()):
        return rebuild_run(folder)
    return Run(folder, manifest, read_document(summary_path, Summary), read_document(timeline_path, Timeline))


def _manifest_path(folder: Path) -> Path:
    if (folder / MANIFEST_NAME).is_file():
        return folder / MANIFEST_NAME
    if not folder.exists():
        raise BadInput(f"Cannot read {folder}: there is no such folder. Check the path.")
    near = (
        folder.parent / MANIFEST_NAME,
        *folder.glob(f"*/{MANIFEST_NAME}"),
        *folder.glob(f"*/*/{MANIFEST_NAME}"),
    )
    example = min((f", such as {path.parent}" for path in near if path.is_file()), default="")
    own = f" Its own report is {folder / 'report.html'}." if (folder / "report.html").is_file() else ""
    raise BadInput(
        f"{folder} is not a run folder: it has no {MANIFEST_NAME}.{own} Give the folder of one run{example}."
    )


def _collect(folder: Path, manifest: Manifest, records: Records) -> Run:
    collector = Collector(manifest, records, folder)
    timeline = collector.timeline()
    write_document(folder / "timeline.json", timeline)
    write_document(folder / "summary.json", collector.summary)
    return Run(folder, manifest, collector.summary, timeline)
