import json
import shutil
import subprocess

import pytest
from typer.testing import CliRunner

from migload import api
from migload.cli.main import app
from support.commands import ROOT


@pytest.fixture
def deploy(tmp_path):
    def write(layout, target, *flags, model="m", out=None, **keys):
        content = {"workloads": [{"model": model, "rate": 9}], "layouts": {"It: 1": layout}} | keys
        (tmp_path / "s.yaml").write_text(json.dumps(content))
        out = tmp_path / (out or target)
        argv = ["deploy", tmp_path / "s.yaml", "--gpu-type", "a100-80gb", "--target", target, "--out", out]
        done = CliRunner().invoke(app, list(map(str, [*argv, *flags])), catch_exceptions=False)
        assert done.exit_code == 0
        return out

    return write


@pytest.fixture(scope="session")
def planned(tmp_path_factory):
    """The folder of a plan for two models that survives the loss of a GPU."""
    out, examples = tmp_path_factory.mktemp("planned") / "plan", ROOT / "examples"
    api.plan(examples / "fleet.yaml", examples / "made-up-profile.csv", survive_gpu_loss=True, out=out)
    return out


@pytest.fixture
def deploy_plan(tmp_path):
    def write(folder, *flags, out="kubernetes"):
        argv = ["deploy", folder / "scenario.yaml", "--target", "kubernetes", "--out", tmp_path / out, *flags]
        assert CliRunner().invoke(app, list(map(str, argv)), catch_exceptions=False).exit_code == 0
        return tmp_path / out

    return write


@pytest.fixture
def compose_config():
    """The project as Compose resolves it. That needs no engine."""
    if not shutil.which("docker-compose"):
        pytest.skip("docker-compose is not on the PATH")

    def resolve(folder):
        done = subprocess.run(
            ["docker-compose", "config", "--format", "json"], cwd=folder, capture_output=True
        )
        assert (done.returncode, done.stderr) == (0, b"")
        return json.loads(done.stdout)["services"]

    return resolve
