"""Named configs in nvidia-mig-parted files."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from migload.common.errors import BadInput, did_you_mean, prefixed
from migload.common.yaml_files import YamlFile, lower_keys, yaml_documents
from migload.gpu import catalogue
from migload.gpu.choice import choose
from migload.gpu.notation import WHOLE_GPU, parse_slices
from migload.gpu.nvml import session, why_no_gpu
from migload.gpu.spec import GpuSpec, check_offline

_KEYS = ("devices", "device-filter", "mig-enabled", "mig-devices")
_MAX_COUNT = 64
# mig-parted reads YAML 1.1, in which all of these are booleans.
_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


@dataclass(frozen=True)
class _PartedEntry:
    where: str
    indexes: tuple[int, ...] | None
    pci_ids: frozenset[int] | None
    slices: tuple[str, ...]

    def covers(self, index: int, pci_ids: Sequence[int | None]) -> bool:
        filtered_out = self.pci_ids is not None and self.pci_ids.isdisjoint(pci_ids)
        return not filtered_out and (self.indexes is None or index in self.indexes)


def read_parted(
    path: Path, config: str, gpu_type: str | None = None, devices: Sequence[int | str] = ()
) -> tuple[list[GpuSpec], list[int | str]]:
    """What the config asks of each chosen GPU that it covers, and those GPUs.

    With `gpu_type` no hardware is needed: the GPUs are `devices`, or those that the config numbers, or one.
    """
    entries = _read_config(path, config)
    targets: list[tuple[int | str, int, Sequence[int | None]]]
    if gpu_type:
        numbered = sorted({index for entry in entries for index in entry.indexes or ()})
        indexes = [int(device) for device in devices if str(device).isdecimal()] or numbered or [0]
        targets = [(index, index, catalogue.gpu_type(gpu_type).pci_ids) for index in indexes]
    else:
        if reason := why_no_gpu():
            raise BadInput(
                f"What '{config}' in {path} means depends on the GPU. {reason} `migload layouts`, "
                "`migload simulate` and `migload deploy` take --gpu-type in its place."
            )
        with session():
            targets = [(c.gpu.uuid, c.gpu.index, [c.gpu.pci_id]) for c in choose(devices)]
    specs: dict[int | str, GpuSpec] = {}
    for device, index, pci_ids in targets:
        # mig-parted applies the entries in order, so the last one counts.
        if covering := [entry for entry in entries if entry.covers(index, pci_ids)]:
            with prefixed(covering[-1].where):
                specs[device] = _spec(covering[-1], gpu_type)
    if not specs:
        raise BadInput(
            f"No entry of '{config}' in {path} covers {gpu_type or 'the chosen GPUs'}. "
            "Check its 'devices' and 'device-filter', or choose another config."
        )
    return list(specs.values()), list(specs)


def _spec(entry: _PartedEntry, gpu_type: str | None) -> GpuSpec:
    if not entry.slices:
        raise BadInput("this turns MIG on and creates no instance to serve on. Choose another config.")
    spec = GpuSpec(entry.slices, type=gpu_type)
    check_offline(spec)
    return spec


def _read_config(path: Path, config: str) -> list[_PartedEntry]:
    files = [file for document in yaml_documents(path) for file in _config_files(path, document)]
    if not files:
        raise BadInput(
            f"{path} is not a mig-parted config: it has no 'mig-configs'. Give one, or its ConfigMap."
        )
    known = [(name, file) for file in files for name in _lowered(file.content)["mig-configs"]]
    found = [k for k in known if k[0] == config] or [k for k in known if k[0].lower() == config.lower()]
    if not found:
        raise BadInput(f"{path} has no config '{config}'.{did_you_mean(config, dict(known))}")
    if len(found) > 1:
        raise BadInput(f"{path} holds {len(found)} configs called '{config}'. Give a file with one.")
    name, file = found[0]
    top = _lowered(file.content)
    if str(top.get("version", "v1")).lower() != "v1":
        raise BadInput(f"{path} has the version '{top['version']}', and migload reads v1. Export it as v1.")
    listed = top["mig-configs"][name]
    lines = {place[1:]: line for place, line in file.lines.items()}
    entries = []
    for number, content in enumerate(listed if isinstance(listed, list) else [listed]):
        where = f"{path}, line {lines.get((name, number)) or lines.get((name,))}"
        with prefixed(where):
            entries.append(_entry(where, _lowered(content)))
    return entries


def _config_files(path: Path, document: YamlFile) -> Iterator[YamlFile]:
    """The document itself, or the files that it holds as text, as a ConfigMap or Helm's values do."""
    if isinstance(_lowered(document.content).get("mig-configs"), dict):
        yield document
        return
    for place, line in document.lines.items():
        value = document.content
        for step in place:
            value = value.get(step, {}) if isinstance(value, dict) else value[step]
        if isinstance(value, str) and re.search(r"(?im)^mig-configs:", value):
            # The blank lines make its line numbers those of the outer file.
            for inner in yaml_documents(path, "\n" * line + value):
                yield from _config_files(path, inner)


def _lowered(content: Any) -> dict[str, Any]:
    return lower_keys(content) if isinstance(content, dict) else {}


def _entry(where: str, content: dict[str, Any]) -> _PartedEntry:
    for key in content:
        if key not in _KEYS:
            raise BadInput(f"unknown key '{key}'.{did_you_mean(key, _KEYS)}")
    enabled = _FLAGS.get(str(content.get("mig-enabled")).lower())
    if enabled is None or "devices" not in content:
        raise BadInput("an entry needs 'devices', and 'mig-enabled' as true or false. Add them.")
    slices = _slices(content.get("mig-devices") or {})
    if slices and not enabled:
        raise BadInput("'mig-devices' needs `mig-enabled: true`. Change one of them.")
    everywhere = str(content["devices"]).lower() == "all"
    indexes = None if everywhere else _numbers(content["devices"], 10, "'devices' as all, or like [0, 1]")
    wanted = content.get("device-filter")
    pci_ids = frozenset(_numbers(wanted, 16, "'device-filter' like \"0x233010DE\"")) if wanted else None
    return _PartedEntry(where, indexes, pci_ids, slices if enabled else (WHOLE_GPU,))


def _numbers(value: Any, base: int, form: str) -> tuple[int, ...]:
    try:
        return tuple(int(str(item), base) for item in (value if isinstance(value, list) else [value]))
    except ValueError:
        raise BadInput(f"cannot read '{value}'. Write {form}.") from None


def _slices(counts: Any) -> tuple[str, ...]:
    if not isinstance(counts, dict):
        raise BadInput("'mig-devices' maps each profile to a count. Write it like {1g.10gb: 7}.")
    names: list[str] = []
    for profile, count in counts.items():
        if not str(count).isdecimal() or int(count) > _MAX_COUNT:
            raise BadInput(f"'{count}' is not a count of {profile} instances. Give a small whole number.")
        if "c." in profile.lower():
            raise BadInput(f"'{profile}' splits a GPU instance, which migload does not do. Use whole ones.")
        names += [name for each, name in parse_slices(profile) for _ in range(each * int(count))]
    return tuple(names)
