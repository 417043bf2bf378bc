"""From two result folders of any one kind to their diff."""

from pathlib import Path

from migload.common.errors import BadInput
from migload.planning.plan import PLAN_FILE, read_plan
from migload.results.folder import MANIFEST_NAME, open_run
from migload.studies.capacity.document import CapacityStudy
from migload.studies.compare.document import Comparison
from migload.studies.diff.capacities import diff_capacities, diff_comparisons
from migload.studies.diff.document import Diff, Kind
from migload.studies.diff.plans import diff_plans
from migload.studies.diff.runs import diff_runs
from migload.studies.peak.document import PeakStudy

_FILES: dict[Kind, str] = {
    "capacity": CapacityStudy.FILE,
    "comparison": Comparison.FILE,
    "plan": PLAN_FILE,
    "run": MANIFEST_NAME,
}


def diff_folders(before: Path, after: Path, tolerance: float) -> Diff:
    """A path may also be that of the folder's JSON file."""
    (old, kind), (new, other) = _located(before), _located(after)
    if kind != other:
        raise BadInput(f"{old} is a {kind}, and {new} is a {other}. Give two of one kind.")
    match kind:
        case "capacity":
            return diff_capacities(CapacityStudy.read(old), CapacityStudy.read(new), (old, new), tolerance)
        case "comparison":
            return diff_comparisons(Comparison.read(old), Comparison.read(new), (old, new), tolerance)
        case "plan":
            return diff_plans(read_plan(old), read_plan(new), (old, new), tolerance)
    return diff_runs(open_run(old), open_run(new), tolerance)


def _located(path: Path) -> tuple[Path, Kind]:
    folder = path.parent if path.name in (*_FILES.values(), "summary.json") else path
    for kind, name in _FILES.items():
        if (folder / name).is_file():
            return folder, kind
    if not folder.exists():
        raise BadInput(f"Cannot read {folder}: there is no such folder. Check the path.")
    if (folder / PeakStudy.FILE).is_file():
        raise BadInput(f"{folder} holds peaks, which have no diff. Make a plan of each side, and diff those.")
    near = (
        file.parent
        for name in _FILES.values()
        for file in (folder.parent / name, *folder.glob(f"*/{name}"))
        if file.is_file()
    )
    example = min((f", such as {one}" for one in near), default="")
    raise BadInput(f"{folder} holds no run, capacity, comparison or plan. Give the folder of one{example}.")
