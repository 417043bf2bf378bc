"""`export`, `serve` and `deploy`."""

import shlex
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from migload.cli import options
from migload.cli.options import option, read_scenario
from migload.common.errors import BadInput
from migload.common.progress import warn_unused
from migload.common.units import parse_seconds
from migload.common.wording import listing

app = typer.Typer()


_KUBERNETES: dict[str, Any] = {"rich_help_panel": "Kubernetes"}


class Target(StrEnum):
    COMPOSE = "compose"
    KUBERNETES = "kubernetes"
    MIG_PARTED = "mig-parted"


class MigStrategy(StrEnum):
    MIXED = "mixed"
    SINGLE = "single"


class Cloud(StrEnum):
    GKE = "gke"
    EKS = "eks"
    AKS = "aks"


@app.command()
def export(
    source: Annotated[
        str,
        typer.Argument(
            metavar="SOURCE",
            help="resnet18, resnet50, distilbert, bert-base, minilm or vit; a Hugging Face name; "
            "module:factory; an .onnx file; or a scenario, for all its `models`.",
        ),
    ],
    name: Annotated[str | None, typer.Option(help="The model's name. Default: from SOURCE.")] = None,
    inputs: Annotated[
        list[str] | None, option("NAME:TYPE:DIMS", "Once for each input: ids:int64:batch,seq.", "--input")
    ] = None,
    weights: Annotated[Path | None, option("FILE", "A checkpoint to load.")] = None,
    fp16: Annotated[bool, typer.Option("--fp16", help="Compute in half precision.")] = False,
    pretrained: Annotated[
        bool, typer.Option("--pretrained", help="Download a built-in model's trained weights.")
    ] = False,
    pooling: Annotated[
        bool, typer.Option("--pooling", help="Include a sentence-transformers model's pooling.")
    ] = False,
    max_batch: Annotated[int | None, option("N", "The dynamic batcher's limit. Default: 8.", min=1)] = None,
    queue_delay: Annotated[str | None, option("TIME", "How long it may wait to fill a batch: 2ms.")] = None,
    out: Annotated[Path | None, option("REPOSITORY", "Default: model_repository, or the scenario's.")] = None,
) -> None:
    """Export a model to ONNX, as an entry of a Triton model repository."""
    from migload.models.repository import describe_export, export_models
    from migload.models.specs import spec_from_flags
    from migload.report.terminal import say, say_path
    from migload.scenario.sources import default_name

    keys = {"fp16": fp16, "pretrained": pretrained, "pooling": pooling}
    batching = {"max_batch": max_batch, "queue_delay": queue_delay}
    if source.lower().endswith((".yaml", ".yml")):
        if name or inputs or weights or any((keys | batching).values()):
            raise BadInput(f"{source} describes its models itself. Put the options under its 'models'.")
        scenario = read_scenario(Path(source))
        repository, specs = out or scenario.model_repository, scenario.exported
        if not specs:
            raise BadInput(f"{source} has nothing to export. Add, say, `models: {{resnet50: resnet50}}`.")
    else:
        spec = spec_from_flags(source, inputs or [], weights, **keys, **batching)
        repository, specs = out or Path("model_repository"), {name or default_name(source): spec}
    made = export_models(repository, specs)
    for model in specs:
        say_path("Exported" if model in made else "Already up to date", repository / model)
        for line in describe_export(repository / model):
            say(f"  {line}")


@app.command()
def serve(
    file: options.ScenarioFile,
    layout: options.LayoutName = None,
    port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="The first server's port. Default: free ones.")
    ] = None,
    out: options.Out = None,
    devices: options.Devices = None,
    yes: options.Yes = False,
    dry_run: options.DryRun = False,
) -> None:
    """Keep a layout's servers up for tests by hand, until Ctrl-C."""
    from migload.common.files import SCENARIO_FILE
    from migload.gpu.consent import show_dry_run
    from migload.report.blocks import Grid
    from migload.report.terminal import print_grid, say, say_path, say_warnings
    from migload.scenario.protocols import PROTOCOLS
    from migload.scenario.unused import warn_unused_devices
    from migload.serving.fleet import FleetOptions, preview_fleet
    from migload.serving.serve import serve_layout, wait_for_failure

    scenario = read_scenario(file, devices=devices)
    if scenario.endpoints:
        raise BadInput(f"{file} names servers that already run. Give it 'layouts' in place of 'endpoints'.")
    warn_unused({"'preemption'": scenario.preemption}, "only a run takes servers away")
    warn_unused_devices(scenario, layout)
    layout, fleet_options = scenario.layout_name(layout), FleetOptions(yes=yes, http=True, first_port=port)
    if dry_run:
        show_dry_run(preview_fleet(scenario, layout, fleet_options))
        return
    with serve_layout(scenario, layout, out, fleet_options) as (fleet, folder):
        rows = [
            (
                s.name,
                *((s.url, s.http_url or "") if PROTOCOLS[s.protocol].over_grpc else ("", s.url)),
                ", ".join(s.models),
            )
            for s in fleet.servers
        ]
        print_grid(Grid(("Server", "gRPC", "HTTP", "Models"), rows).without_empty_columns())
        say_warnings(fleet.warnings)
        say_path("Logs", folder)
        say_path("To load them", f"migload run {shlex.quote(str(folder / SCENARIO_FILE))}")
        say("Ready. Ctrl-C stops the servers.", "good")
        wait_for_failure(fleet)


@app.command()
def deploy(
    file: options.ScenarioFile,
    target: Annotated[Target, typer.Option(case_sensitive=False, help="What to write.")],
    layout: options.LayoutName = None,
    gpu_type: options.GpuType = None,
    out: options.Out = None,
    devices: options.Devices = None,
    image: Annotated[str | None, typer.Option(help="The image of migload. Default: migload:VERSION.")] = None,
    router: Annotated[
        bool, typer.Option(help="Give each model with several servers one address, behind nginx.")
    ] = True,
    router_image: Annotated[str, typer.Option(metavar="IMAGE", help="A stock nginx.")] = "nginx:1.28-alpine",
    workers: Annotated[int, typer.Option(min=1, max=256, help="Locust workers.", **_KUBERNETES)] = 2,
    namespace: Annotated[str, typer.Option(help="The namespace.", **_KUBERNETES)] = "migload",
    node_selector: Annotated[
        list[str] | None, option("KEY=VALUE", "A label of the GPU nodes.", **_KUBERNETES)
    ] = None,
    mig_strategy: Annotated[
        MigStrategy, typer.Option(case_sensitive=False, help="The device plugin's.", **_KUBERNETES)
    ] = MigStrategy.MIXED,
    models_claim: Annotated[
        str | None,
        option("NAME", "A volume claim that holds the model repository. Default: a new one.", **_KUBERNETES),
    ] = None,
    server_cpu: Annotated[str, option("CORES", "What a GPU server requests.", **_KUBERNETES)] = "1",
    server_memory: Annotated[str, option("SIZE", "What a server requests.", **_KUBERNETES)] = "4Gi",
    managed: Annotated[
        Cloud | None, typer.Option(case_sensitive=False, help="Make node pools on this cloud.", **_KUBERNETES)
    ] = None,
    openshift: Annotated[
        bool, typer.Option("--openshift", help="Use its operator's names and its user ids.", **_KUBERNETES)
    ] = False,
    dra: Annotated[
        bool, typer.Option("--dra", help="Claim slices from NVIDIA's DRA driver.", **_KUBERNETES)
    ] = False,
    autoscale: Annotated[
        bool, typer.Option("--autoscale", help="Let KEDA scale a plan's replicas.", **_KUBERNETES)
    ] = False,
    prometheus: Annotated[
        str | None, option("URL", "Where KEDA reads the routers' request counts.", **_KUBERNETES)
    ] = None,
    start_time: Annotated[
        str | None,
        option("TIME", "How long a server takes to start. Default: the plan's, or 2m.", **_KUBERNETES),
    ] = None,
    fresh: Annotated[
        bool, typer.Option("--fresh", help="Leave out the steps from a plan's earlier fleet.", **_KUBERNETES)
    ] = False,
) -> None:
    """Write a layout for Docker Compose, Kubernetes or nvidia-mig-parted, with a scenario that tests it."""
    from migload.planning.handover import fleet_before, plan_facts
    from migload.report.terminal import say, say_path, say_warnings
    from migload.serving.deploy.settings import Settings
    from migload.serving.deploy.topology import build_topology
    from migload.serving.deploy.writer import README_FILE, write_deployment

    topology = build_topology(read_scenario(file, devices=devices), layout, gpu_type)
    plan = plan_facts(file, topology.layout)
    moves = plan and plan.steps is not None and target is Target.KUBERNETES and topology.hosts and not fresh
    settings = Settings(
        image,
        workers,
        namespace,
        node_selector or (),
        mig_strategy.value,
        models_claim,
        router,
        router_image,
        server_cpu,
        server_memory,
        dra=dra,
        managed=managed and managed.value,
        openshift=openshift,
        autoscale=autoscale,
        prometheus=prometheus or Settings.prometheus,
        start_s=parse_seconds(start_time) if start_time else (plan or Settings).start_s,
        plan=plan,
        before=fleet_before(file, topology) if moves else None,
    )
    if not autoscale:
        warn_unused({"--prometheus": prometheus, "--start-time": start_time}, "there is no --autoscale")
    if target is not Target.KUBERNETES:
        given = {
            "--workers": workers != Settings.workers,
            "--namespace": namespace != Settings.namespace,
            "--node-selector": node_selector,
            "--mig-strategy": mig_strategy != Settings.mig_strategy,
            "--models-claim": models_claim,
            "--managed": managed,
            "--openshift": openshift,
            "--dra": dra,
            "--fresh": fresh,
            "--autoscale": autoscale,
            "--image": target is Target.MIG_PARTED and image,
        }
        warn_unused(given, f"the target is {target}")
    options.warn_own_type(gpu_type, [topology.scenario.layouts[topology.layout]])
    bundle = write_deployment(topology, target.value, settings, file, out)
    say(f"Wrote {listing(list(bundle.files), 12)}", "good")
    say_warnings(bundle.warnings)
    say_path("Next steps", bundle.folder / README_FILE)
