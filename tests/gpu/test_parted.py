import codecs
import textwrap

import pytest
import yaml

from migload.common.errors import BadInput
from migload.gpu.catalogue import GPU_TYPES
from migload.gpu.parted import read_parted
from support.nvml import uuid

CONFIG = """\
version: v1
mig-configs:
  mixed:
    - devices: [0]
      mig-enabled: false
    - devices: [1, 2]
      device-filter: ["0x20B210DE", 0x233010DE]
      mig-enabled: true
      mig-devices:
        "3g.40gb": 1
        "1g.10gb": 2
"""
SLICES = [("gpu",), ("3g.40gb", "1g.10gb", "1g.10gb"), ("3g.40gb", "1g.10gb", "1g.10gb")]


@pytest.fixture
def save(tmp_path):
    def save(content):
        path = tmp_path / "config.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


@pytest.mark.parametrize(
    "content",
    [
        CONFIG,
        codecs.BOM_UTF8 + CONFIG.replace("\n", "\r\n").encode(),
        CONFIG.encode("utf-16"),
        CONFIG.upper(),
        CONFIG.replace("true", "yes").replace("false", "off").replace(": 2", ': "2"'),
    ],
    ids=["plain", "windows", "utf-16", "upper case", "yaml 1.1"],
)
def test_a_config_gives_each_gpu_its_slices(save, content):
    specs, devices = read_parted(save(content), "mixed", "a100-80gb")
    assert ([spec.slices for spec in specs], devices) == (SLICES, [0, 1, 2])


def test_on_hardware_only_chosen_gpus_that_pass_the_filter_are_covered(save, make_host):
    make_host("a100-80gb", "a100-40gb", "h100-80gb")
    specs, devices = read_parted(save(CONFIG), "mixed", devices=[1, 2])
    assert ([spec.slices for spec in specs], devices) == (SLICES[2:], [uuid(2)])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("mixed", "mixes", "no config 'mixed'. Did you mean 'mixes'"),
        ('": 2', '": 5', "line 6: 3g.40gb+5x1g.10gb does not fit"),
        ('": 2', '": many', "line 6: 'many' is not a count"),
        ("mig-devices", "mig-device", "Did you mean 'mig-devices'"),
        ("[1, 2]", "some", "cannot read 'some'"),
        ("3g.40gb", "1c.3g.40gb", "splits a GPU instance"),
        ("mig-configs", "configs", "not a mig-parted config"),
        ("[1, 2]", "[1, 2]\n      Devices: [3]", "line 6: 'Devices' is given twice"),
        ("v1", "v2", "migload reads v1"),
    ],
)
def test_a_wrong_config_is_refused_with_its_place(save, old, new, message):
    with pytest.raises(BadInput) as refusal:
        read_parted(save(CONFIG.replace(old, new)), "mixed", "a100-80gb")
    assert message in str(refusal.value)


def test_nvidias_own_configs_are_read(shared_data):
    default = shared_data / "nvidia" / "mig-parted-config-default.yaml"
    for name in GPU_TYPES:
        (spec,), _ = read_parted(default, "all-balanced", name)
        assert len(spec.slices) == (3 if name in ("a30", "rtx-pro-6000") else 4)
    named = {f"all-{p.name}" for gpu in GPU_TYPES.values() for p in gpu.plain_profiles}
    assert named <= yaml.safe_load(default.read_text())["mig-configs"].keys()
    assert read_parted(default, "all-1g.10gb", "a100-40gb")[0][0].slices == ("1g.10gb",) * 4
    example = shared_data / "nvidia" / "mig-parted-example-config.yaml"
    assert [len(w.slices) for w in read_parted(example, "custom-config", "a100-40gb")[0]] == [1] * 4 + [
        7,
        3,
        2,
        4,
    ]
    for config in yaml.safe_load(example.read_text())["mig-configs"].keys() - {"all-enabled"}:
        assert read_parted(example, config, "a100-40gb")[0]
    with pytest.raises(BadInput, match="creates no instance"):
        read_parted(example, "all-enabled", "a100-40gb")


def test_a_config_is_found_in_the_config_map_of_a_manifest(save):
    inner = textwrap.indent(CONFIG, "    ")
    manifest = f"kind: Namespace\n---\nkind: ConfigMap\ndata:\n  config.yaml: |\n{inner}---\n"
    quoted = yaml.safe_dump({"kind": "List", "items": [{"data": {"config.yaml": CONFIG}}]})
    for content in (manifest, quoted):
        assert [spec.slices for spec in read_parted(save(content), "mixed", "a100-80gb")[0]] == SLICES
    with pytest.raises(BadInput, match="line 9: unknown key 'device'"):
        read_parted(save(manifest.replace("devices: [0]", "device: [0]")), "mixed", "a100-80gb")
    with pytest.raises(BadInput, match="2 configs called 'mixed'"):
        read_parted(save(manifest * 2), "mixed", "a100-80gb")
