"""A container on a slice through Apptainer, which needs neither a daemon nor root.

Its processes are our own children, so they inherit the slice's cores and end with their group.
"""

import platform
import shlex
import shutil
import subprocess
from pathlib import Path

from migload.common.errors import BadInput, CannotMeasure
from migload.common.files import cache_path, exclusive, safe_name, short_hash
from migload.common.progress import step
from migload.scenario.fields import is_sif
from migload.serving.containers import Command, Container, Image, mount_flags
from migload.serving.docker import check_image


class ApptainerImage(Image):
    """A .sif file, or an image of a registry, which is made into one in the cache."""

    engine = "apptainer"

    @property
    def file(self) -> Path:
        if is_sif(self.name):
            return Path(self.name)
        # Nodes of two architectures may share a home.
        return cache_path(f"{safe_name(self.name)}-{short_hash(self.name, platform.machine())}.sif")

    @property
    def pull_command(self) -> str:
        pull = ["apptainer", "pull", str(self.file), self._source]
        return f"mkdir -p {shlex.quote(str(self.file.parent))} && {shlex.join(pull)}"

    @property
    def _source(self) -> str:
        return "docker://" + check_image(self.name.removeprefix("docker://"))

    def check(self) -> None:
        if not shutil.which("apptainer"):
            raise CannotMeasure(
                f"Running {self.name} needs `apptainer` on the PATH. Load its module, or {self._instead}."
            )
        if is_sif(self.name) and not self.file.is_file():
            raise BadInput(f"`{self._key}` names {self.file}, which is no file. Check the path.")

    def is_here(self) -> bool:
        return bool(shutil.which("apptainer")) and self.file.is_file()

    def fetch(self) -> None:
        if (file := self.file).is_file():
            return
        with exclusive(file.with_suffix(".lock"), f"pulling {self.name}", "Set XDG_CACHE_HOME elsewhere."):
            if file.is_file():
                return
            draft = file.with_suffix(".part")
            with step(f"Pulling {self.name} into {file.parent}"):
                pull = ["apptainer", "pull", "--force", "--disable-cache", str(draft), self._source]
                if subprocess.run(pull, stdout=2, check=False).returncode:
                    raise CannotMeasure(
                        f"Apptainer could not pull {self.name}. Check `{self._key}`. If this node has no "
                        f"network, run on one that shares its files: {self.pull_command}"
                    )
                draft.rename(file)

    def command(self, container: Container) -> Command:
        # Apptainer mounts the home, whose Python packages would hide the image's.
        env = {"PYTHONNOUSERSITE": "1", **container.where.env, **container.secrets}
        # It would also pass on all our variables, and have a shell evaluate their values.
        argv = ["apptainer", "exec" if container.argv else "run", "--cleanenv", "--no-eval"]
        argv += ["--nv"] * bool(env.get("CUDA_VISIBLE_DEVICES"))
        if pipes := env.get("CUDA_MPS_PIPE_DIRECTORY"):
            argv += mount_flags(Path(pipes))
        return Command(
            [*argv, *container.mounts, str(self.file), *container.argv],
            {f"APPTAINERENV_{name}": value for name, value in env.items()},
        )
