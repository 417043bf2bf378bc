"""The commands, flags and keys that messages advise exist, for every command that can print the message."""

import ast
import json
import re
from pathlib import Path

import typer

import migload
from migload.cli.main import app

PACKAGE = Path(migload.__file__).parent
FLAG = r"(?<![\w-])(?:--[a-z][a-z0-9-]*[a-z0-9]|-[Ht]\b)"

LIVE = ("run", "capacity", "compare", "confirm", "power tune", "profile run")
PREDICTING = ("simulate", "plan", "compare")
# The commands that reach a part of the package. The first entry that fits counts.
REACHED_BY = {
    "run/flags": ("run",),
    "run/flagged": ("run",),
    "serving/deploy": ("deploy",),
    "serving": (*LIVE, "serve"),
    "gpu": (*LIVE, "serve"),
    "models": (*LIVE, "serve", "export"),
    "load": LIVE,
    "telemetry": LIVE,
    "run": LIVE,
    "results": LIVE,
    "report": LIVE,
    "scenario": (*LIVE, *PREDICTING),
    "readers": (*LIVE, *PREDICTING),
    "profiles/curves": (*LIVE, *PREDICTING),
    "profiles": ("profile import",),
    "simulation/tokens/fit": ("profile fit", "profile import"),
    "simulation": PREDICTING,
    "planning": ("plan",),
    "spot/serve": ("spot serve",),
    "spot/train": ("spot train",),
    "studies/capacity/answer": ("capacity",),
    "studies/capacity": ("capacity", "compare"),
    "studies/compare": ("compare",),
    "studies/confirm": ("confirm",),
    "studies/power": ("power tune",),
    "studies/profile/fitting": ("profile fit",),
    "studies/profile/token_fitting": ("profile fit", "profile import"),
    "studies/profile": ("profile run",),
    "swarm": ("run",),
}


# These are other programs' flags, or reach only the command that has them.
EXCUSED = {
    ("profiles/analyzers.py", "--gpus"),
    ("profiles/curves.py", "--profile"),
    ("scenario/model_server.py", "--port"),
    ("serving/deploy/gpu_operator.py", "--format"),
    ("serving/deploy/kubernetes.py", "--host"),
    ("serving/fleet.py", "--port"),
}
TRITONS_KEYS = {"response_cache", "version_policy"}


def commands(command, name=""):
    for word, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, f"{name} {word}".strip())
    if not hasattr(command, "commands"):
        yield name, {flag for option in command.params for flag in (*option.opts, *option.secondary_opts)}


FLAGS = dict(commands(typer.main.get_command(app)))
OURS = set().union(*FLAGS.values())


def texts(node):
    """Each string but docstrings, with {} for what is filled in."""
    if isinstance(node, ast.JoinedStr):
        yield "".join(part.value if isinstance(part, ast.Constant) else "{}" for part in node.values)
    elif isinstance(node, ast.Constant):
        yield from [node.value] * isinstance(node.value, str)
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
        for child in ast.iter_child_nodes(node):
            yield from texts(child)


MESSAGES = [
    (path.relative_to(PACKAGE).as_posix(), text)
    for path in sorted(PACKAGE.rglob("*.py"))
    for text in texts(ast.parse(path.read_text()))
    if " " in text
]


def test_each_command_that_a_message_gives_exists_with_its_flags():
    given = [
        (file, "".join(line))
        for file, text in MESSAGES
        for line in re.findall(r"(?<=`)migload ([^`]+)|(?:^|: )migload ([a-z]+ \{\}[^.]*$)", text)
    ]
    assert len(given) > 40
    wrong = []
    for file, line in given:
        name = next((name for name in FLAGS if re.match(rf"{name}\b", line)), None)
        wrong += [] if name and set(re.findall(FLAG, line)) <= FLAGS[name] else [(file, line)]
    assert wrong == []


def advised_flags(text):
    """Each with the commands named beside it. A first sentence and a `Remove` tell of what was given."""
    first, *advice = re.split(r"(?<=[.?]) (?=[A-Z{])", text)
    for sentence in (sentence for sentence in advice if not re.search("[Rr]emove|without", sentence)):
        named = [name for name in FLAGS if f"`migload {name}" in sentence]
        named += ["plan"] * bool(re.search("[Pp]lan with", sentence))
        for flag in set(re.findall(FLAG, sentence)) & OURS - set(re.findall(FLAG, first)):
            yield flag, named


def test_an_advised_flag_is_one_of_every_command_that_can_print_it():
    wrong, checked = [], 0
    for file, text in MESSAGES:
        names = next((names for part, names in REACHED_BY.items() if file.startswith(part)), ())
        for flag, named in advised_flags(text):
            checked += 1
            lacking = [name for name in named or names if flag not in FLAGS[name]]
            if len(lacking) >= max(len(named), 1) and (file, flag) not in EXCUSED:
                wrong.append(f"{file}: {flag} is no flag of {lacking}: {text[-130:]}")
    assert checked > 50
    assert wrong == [], "\n".join(wrong)


def test_each_key_that_a_message_advises_is_a_scenarios():
    words = set(
        re.findall(
            r'"(\w+)"', json.dumps(json.loads((PACKAGE / "scenario/scenario.schema.json").read_text()))
        )
    )
    advised = {
        (file, key)
        for file, text in MESSAGES
        for keys in re.findall(
            r"`(\w+): |\b(?:[Aa]dd|[Ss]et|[Rr]aise|[Ll]ower|[Rr]emove|[Uu]se) '([\w.]+)'", text
        )
        for key in "".join(keys).split(".")
    }
    assert len(advised) > 100
    assert sorted((file, key) for file, key in advised if key not in words | TRITONS_KEYS) == []
