"""What the simulator expects of a live run, kept in the run's folder."""

from migload.common.errors import BadInput, CannotMeasure
from migload.common.files import write_document
from migload.profiles.curves import Profile
from migload.results.folder import PREDICTION_FILE, Run
from migload.simulation.simulate import simulate


def save_prediction(run: Run) -> None:
    """Simulate the schedule that the run had, if its scenario names a profile. A failure is a warning."""
    scenario, manifest = run.scenario, run.manifest
    if not scenario.profile or not run.summary.duration_s or manifest.origin.kind == "simulated":
        return
    as_run = scenario.model_copy(update={"duration": run.summary.duration_s, "warmup": manifest.warmup_s})
    gpu_type = next((endpoint.gpu_type for endpoint in manifest.endpoints), None)
    emulated = manifest.origin.kind == "emulated"
    try:
        if manifest.loads[1:]:
            raise BadInput("Its load was changed as it ran. Run it again at one load.")
        routings = {workload.routing or scenario.routing for workload in scenario.workloads}
        if manifest.workers > 1 and "least-outstanding" in routings:
            raise BadInput("Each of its workers routed by its own open requests alone. Use one process.")
        profile = Profile.load(scenario.profile)
        result = simulate(as_run, profile, manifest.layout, gpu_type, emulated=emulated, live=manifest)
    except (BadInput, CannotMeasure) as error:
        run.add_warning(f"The simulator cannot predict this run. {error}")
        return
    write_document(run.folder / PREDICTION_FILE, result.summary())
