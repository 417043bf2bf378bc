"""The size of a plain install, from a wheel and from a git URL, and whether it then tests a real server.

python benchmarks/install.py

The git URL gives the last commit. A size is the whole venv on disk, with its pip, as `du -sm` counts it.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from measuring import Table, trivial_triton

ROOT = Path(__file__).resolve().parents[1]
MOST_MB = 400


def output(*argv, cwd=None):
    done = subprocess.run(argv, cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, argv))} ended with {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout


def installed(source, venv):
    """Its size in MB."""
    output(sys.executable, "-m", "venv", venv)
    output(venv / "bin" / "pip", "install", source)
    return int(output("du", "-sm", venv).split()[0])


def load_test(venv, url):
    """The requests that were answered, and what `doctor` finds. Any command that fails ends the benchmark."""

    def migload(*args):
        return output(venv / "bin" / "migload", *args, cwd=venv)

    load = ["-H", url, "--model", "small", "--rate", "100", "--slo", "p50=1s"]
    summary = json.loads(migload("run", *load, "-t", "5s", "--out", "run", "--json"))
    locustfile = migload("locustfile").strip()
    output(venv / "bin" / "locust", "-f", locustfile, "--headless", *load, "-t", "5s", cwd=venv)
    migload("capacity", *load, "--max-rate", "200", "--max-time", "60s", "--out", "capacity")
    migload("report", "run")
    migload("diff", "capacity", "capacity")
    migload("init", "-H", url)
    return summary["workloads"]["small"], json.loads(migload("doctor", "--json"))["checks"]


def main():
    table = Table("Installed from", f"MB, at most {MOST_MB}", "Requests answered", "The engine")
    with tempfile.TemporaryDirectory() as scratch:
        output(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", scratch, ROOT)
        sources = {"A wheel": next(Path(scratch).glob("*.whl")), "A git URL": f"git+{ROOT.as_uri()}"}
        for at, (name, source) in enumerate(sources.items()):
            size_mb = installed(source, venv := Path(scratch, str(at)))
            with trivial_triton() as server:
                result, checks = load_test(venv, server.url)
            (engine,) = (check for check in checks if check["name"] == "Engine")
            answered = f"{result['ok']} of {result['scheduled']}"
            met = size_mb <= MOST_MB and result["ok"] == result["scheduled"] and engine["status"] == "ok"
            table.row(name, str(size_mb), answered, engine["found"], met=met)
    table.close()


if __name__ == "__main__":
    main()
