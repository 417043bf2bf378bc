import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from migload.common.errors import BadInput
from migload.gpu.catalogue import GPU_TYPES, gpu_type
from migload.gpu.geometry import maximal_layouts, mixes, nearest_legal, place, try_place
from migload.gpu.notation import parse_slices
from migload.gpu.spec import GpuSpec, check_offline
from support.commands import migload

A100 = gpu_type("a100-80gb")
CLASSIC = [A100.profile(name) for name in ("1g", "2g", "3g", "4g", "7g")]


def names_in(text):
    return [name for count, name in parse_slices(text) for _ in range(count)]


@pytest.mark.parametrize(
    ("name", "profiles", "counts"),
    [
        ("a100-80gb", CLASSIC, (19, 14, 37)),
        ("a100-80gb", None, (78, 38, 77)),
        ("h100-80gb", None, (78, 38, 77)),
        ("a30", None, (5, 4, 9)),
        ("rtx-pro-6000", None, (5, 4, 9)),
    ],
)
def test_layout_counts_are_the_known_ones(name, profiles, counts):
    layouts = maximal_layouts(gpu_type(name), profiles)
    distinct = {tuple(sorted(placed.profile.name for placed in layout)) for layout in layouts}
    assert (len(layouts), len(distinct), len(mixes(gpu_type(name), profiles))) == counts


def test_the_catalogue_agrees_with_nvidias_listings(shared_data):
    listed = json.loads((shared_data.parent / "reference" / "mig_profiles.json").read_text())["gpus"]
    with_figures = {name for name, gpu in GPU_TYPES.items() if any(p.sm_count for p in gpu.profiles)}
    assert {gpu_type(entry["key"]).name for entry in listed} == with_figures
    for entry in listed:
        ours = {
            p.name: (p.compute_slices, p.memory_slices, list(p.starts), p.max_count, p.sm_count, p.memory_gib)
            for p in gpu_type(entry["key"]).profiles
        }
        assert ours == {
            p["name"]: (
                *(p["compute_slices"], p["memory_slices"], [spot["start"] for spot in p["placements"]]),
                *(p["max_instances"], p.get("sm_count"), p.get("memory_gib")),
            )
            for p in entry["profiles"]
        }


@st.composite
def wanted(draw, profiles_of):
    gpu = draw(st.sampled_from(list(GPU_TYPES.values())))
    pool = [p for p in profiles_of(gpu) for _ in range(8 // p.compute_slices)]
    return gpu, draw(st.lists(st.sampled_from(pool), min_size=1, max_size=5))


def disjoint(spots):
    cells = [cell for profile, start in spots for cell in range(start, start + profile.memory_slices)]
    return len(cells) == len(set(cells))


@given(wanted(lambda gpu: gpu.profiles), st.lists(st.none() | st.integers(0, 7), min_size=5, max_size=5))
def test_no_accepted_layout_overlaps(case, pins):
    gpu, profiles = case
    for starts in (None, pins[: len(profiles)]):
        if placement := try_place(gpu, profiles, starts):
            assert [placed.profile for placed in placement] == profiles
            assert disjoint(placement)
            assert all(s.start in s.profile.starts and s.end <= gpu.memory_slices for s in placement)
            assert all(pin in (None, s.start) for pin, s in zip(starts or (), placement, strict=False))


@given(wanted(lambda gpu: gpu.plain_profiles))
def test_a_layout_is_refused_only_if_no_placement_exists(case):
    gpu, profiles = case
    choices = itertools.product(*(profile.starts for profile in profiles))
    possible = any(disjoint(zip(profiles, starts, strict=True)) for starts in choices)
    assert (try_place(gpu, profiles) is not None) == possible


def test_the_nearest_layouts_are_legal_and_near():
    nearest = nearest_legal(A100, [A100.profile("2g")] * 4)
    assert nearest[0] == "3x2g.20gb+1g.20gb"
    assert all(place(A100, names_in(name)) for name in nearest)


def test_a_lone_3g_leaves_room_for_four_compute_slices():
    assert place(A100, ["3g"])[0].start == 4


@pytest.mark.parametrize(
    ("typed", "names"),
    [
        ("7x1g.10gb", ["1g.10gb"] * 7),
        ("3G + 2g+2g", ["3g.40gb", "2g.20gb", "2g.20gb"]),
        ("MIG 1g.10GB", ["1g.10gb"]),
        ("1g.10gb+me+1g.20gb", ["1g.10gb+me", "1g.20gb"]),
    ],
)
def test_layouts_are_read_as_people_type_them(typed, names):
    assert [placed.profile.name for placed in place(A100, names_in(typed))] == names


@given(st.text("1237gx+.,b mige-", max_size=14))
def test_any_text_is_placed_or_refused(text):
    try:
        placement = place(A100, names_in(text))
    except BadInput as refusal:
        assert str(refusal).endswith(".")
    else:
        assert disjoint(placement)


@pytest.mark.parametrize(
    ("names", "starts", "reason"),
    [
        (["4g", "4g"], None, "8 compute slices, and there are 7. The nearest legal layouts are 4g.40gb+3g"),
        (["3g", "3g", "1g"], None, "9 memory slices"),
        (["2g"], [1], "can start at 0, 2, 4, but not at 1"),
        (["3g", "2g"], [0, 2], "overlap. Leave 'start' out, or use 2g.20gb at 0, 3g.40gb at 4"),
        (["1g.5gb"], None, "no slice '1g.5gb'. Choose from: 1g.10gb, 1g.20gb"),
        (["1g+me", "1g+me"], None, "at most 1"),
    ],
)
def test_an_illegal_layout_gets_its_reason(names, starts, reason):
    with pytest.raises(BadInput) as refusal:
        place(A100, names, starts)
    assert reason in str(refusal.value)


def test_without_a_type_only_the_impossible_is_refused():
    check_offline(GpuSpec(("1g.10gb",) * 7))
    check_offline(GpuSpec(("3g.93gb",)))
    with pytest.raises(BadInput, match="there are 7"):
        check_offline(GpuSpec(("1g",) * 8))
    with pytest.raises(BadInput, match="A100 40GB"):
        check_offline(GpuSpec(("1g.10gb",) * 7, type="a100-40gb"))


def test_gpu_types_are_found_under_the_drivers_names():
    spelt = ("NVIDIA A100-SXM4-40GB", "NVIDIA A100 80GB PCIe", "NVIDIA H100 80GB HBM3", "NVIDIA H100 PCIe")
    assert [gpu_type(name).name for name in spelt] == [
        "a100-40gb",
        "a100-80gb",
        "h100-80gb",
        "h100-80gb-pcie",
    ]
    with pytest.raises(BadInput, match="a100-40gb or a100-80gb"):
        gpu_type("A100")


def test_the_command_lists_layouts_as_json():
    done = migload("layouts", "--gpu-type", "A100-80GB", "--slices", "1g.10gb,2g,3g,4g,7g", "--json")
    layouts = json.loads(done.stdout)["layouts"]
    assert len(layouts) == 19
    assert {"slices": [{"slice": "4g.40gb", "start": 0}, {"slice": "3g.40gb", "start": 4}]} in layouts


@pytest.mark.slow
def test_the_command_draws_what_this_hosts_driver_reports(host):
    host.gpu.cut()
    host.gpu.profiles[3].starts = 1
    assert "[   3g.40gb    ][1g]............ 4/7 3g.40gb+1g.10gb" in migload("layouts", "3g+1g").stdout
    refused = migload("layouts", "2x3g")
    assert (refused.returncode, "nearest legal" in refused.stderr) == (2, True)
