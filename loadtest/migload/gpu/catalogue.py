"""The GPUs that can be partitioned, for use without the hardware. On a real GPU, NVML overrides this."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from migload.common.errors import BadInput, did_you_mean


@dataclass(frozen=True)
class MigProfile:
    """One kind of MIG slice. Placements count memory slices, of which a GPU has more than compute slices."""

    name: str
    compute_slices: int
    memory_slices: int
    starts: tuple[int, ...]
    max_count: int
    sm_count: int | None = None
    memory_gib: float | None = None

    @property
    def named_gb(self) -> int:
        return int(self.name.partition(".")[2].partition("gb")[0])

    @property
    def variant(self) -> str:
        """What follows the memory size, such as `+me` or `+gfx`."""
        return self.name.partition("gb")[2]


@dataclass(frozen=True)
class GpuType:
    name: str
    title: str
    compute_slices: int
    memory_slices: int
    profiles: tuple[MigProfile, ...]
    pci_ids: tuple[int, ...] = ()
    """Device and vendor, as NVML and mig-parted's `device-filter` spell them."""

    @property
    def plain_profiles(self) -> tuple[MigProfile, ...]:
        """The profiles without a media or graphics variant, smallest first."""
        return tuple(profile for profile in self.profiles if not profile.variant)

    def profile(self, name: str) -> MigProfile:
        """The profile with this lower-case name. A bare `1g` is the one with the least memory."""
        for profile in self.profiles:
            if name in (profile.name, f"{profile.compute_slices}g{profile.variant}"):
                return profile
        size = name.partition("g")[0]
        alike = [profile.name for profile in self.plain_profiles if str(profile.compute_slices) == size]
        names = alike or [profile.name for profile in self.plain_profiles]
        raise BadInput(f"The {self.title} has no slice '{name}'. Choose from: {', '.join(names)}.")


# Compute slices, memory slices and legal starts.
_SEVEN = (
    (1, 1, (0, 1, 2, 3, 4, 5, 6)),
    (1, 2, (0, 2, 4, 6)),
    (2, 2, (0, 2, 4)),
    (3, 4, (0, 4)),
    (4, 4, (0,)),
    (7, 8, (0,)),
)
_FOUR = ((1, 1, (0, 1, 2, 3)), (2, 2, (0, 2)), (4, 4, (0,)))
_FOUR_OF_TWELVE = ((1, 3, (0, 3, 6, 9)), (2, 6, (0, 6)), (4, 12, (0,)))

_A100_SMS = (14, 14, 28, 42, 56, 98)
_HOPPER_SMS = (16, 26, 32, 60, 64, 132)
_UNKNOWN = (None,) * len(_SEVEN)


def _gpu(
    name: str,
    title: str,
    devices: Sequence[int],
    gb: Sequence[int],
    gib: Sequence[float | None],
    sms: Sequence[int | None],
    shapes: Sequence[tuple[int, int, tuple[int, ...]]] = _SEVEN,
    variants: Sequence[Sequence[str]] = (("+me",),),
) -> GpuType:
    """`gb`, `gib`, `sms` and `variants` have one item for each of `shapes`. None is an unknown figure."""
    plain = [
        MigProfile(f"{compute}g.{named_gb}gb", compute, memory, starts, len(starts), sm_count, usable_gib)
        for (compute, memory, starts), named_gb, usable_gib, sm_count in zip(
            shapes, gb, gib, sms, strict=True
        )
    ]
    others = [
        replace(base, name=base.name + suffix, max_count=1 if "+me" in suffix else base.max_count)
        for base, suffixes in zip(plain, variants, strict=False)
        for suffix in suffixes
    ]
    pci_ids = tuple(device << 16 | 0x10DE for device in devices)
    return GpuType(name, title, shapes[-1][0], shapes[-1][1], (*plain, *others), pci_ids)


_RTX_VARIANTS = (("+me", "+gfx", "+me.all", "-me"), ("+gfx", "+me.all", "-me"), ("+gfx",))

# fmt: off
GPU_TYPES = {gpu.name: gpu for gpu in (
    _gpu("a30", "A30", [0x20B7],
         (6, 12, 24), (5.81, 11.69, 23.44), (14, 28, 56), _FOUR, (("+me",), ("+me",))),
    _gpu("a100-40gb", "A100 40GB", [0x20B0, 0x20B1, 0x20F1, 0x20F6],
         (5, 10, 10, 20, 20, 40), (4.75, 9.62, 9.62, 19.5, 19.5, 39.25), _A100_SMS),
    _gpu("a100-80gb", "A100 80GB", [0x20B2, 0x20B5, 0x20F3, 0x20F5],
         (10, 20, 20, 40, 40, 80), (9.5, 19.5, 19.5, 39.25, 39.25, 78.75), _A100_SMS),
    _gpu("h100-80gb", "H100 80GB SXM", [0x2330, 0x2324],
         (10, 20, 20, 40, 40, 80), (9.75, 19.62, 19.62, 39.5, 39.5, 79.25), _HOPPER_SMS),
    _gpu("h100-80gb-pcie", "H100 80GB PCIe", [0x2331, 0x2322],
         (10, 20, 20, 40, 40, 80), (9.75, 19.62, 19.62, 39.5, 39.5, 79.25), (14, 14, 30, 46, 62, 114)),
    _gpu("h100-nvl", "H100 NVL 94GB", [0x2321, 0x233A],
         (12, 24, 24, 47, 47, 94), (10.75, 21.62, 21.62, 46.38, 46.38, 93.12), _HOPPER_SMS),
    _gpu("gh200", "GH200 96GB", [0x2342],
         (12, 24, 24, 48, 48, 96), (11.0, 23.0, 23.0, 46.5, 46.5, 93.0), _HOPPER_SMS),
    _gpu("gh200-144gb", "GH200 144GB", [0x2348],
         (18, 36, 36, 72, 72, 144), _UNKNOWN, _UNKNOWN),
    _gpu("h20", "H20 96GB", [0x2329],
         (12, 24, 24, 48, 48, 96), _UNKNOWN, _UNKNOWN),
    _gpu("h200", "H200 141GB", [0x2335, 0x233B],
         (18, 35, 35, 71, 71, 141), (16.0, 32.25, 32.25, 69.5, 69.5, None), _HOPPER_SMS),
    _gpu("b200", "B200 180GB", [0x2901],
         (23, 45, 45, 90, 90, 180), (20.5, 44.25, 44.25, None, None, None), (18, 30, 36, None, None, None)),
    _gpu("gb200", "GB200 186GB", [0x2941],
         (23, 47, 47, 93, 93, 186), _UNKNOWN, _UNKNOWN),
    _gpu("b300", "B300 269GB", [0x3182],
         (34, 67, 67, 135, 135, 269), _UNKNOWN, _UNKNOWN),
    _gpu("gb300", "GB300 278GB", [0x31C2],
         (35, 70, 70, 139, 139, 278), _UNKNOWN, _UNKNOWN),
    _gpu("rtx-pro-6000", "RTX PRO 6000 Blackwell", [0x2BB5],
         (24, 48, 96), (23.62, 47.38, 95.12), (46, 94, 188), _FOUR_OF_TWELVE, _RTX_VARIANTS),
)}
# fmt: on

# What people and drivers call each type, once everything but letters and digits is gone.
_SPELLINGS = {
    "a30": r"a30(24gb?)?",
    "a100-40gb": r"a[18]00(sxm4?|pcie)?40(gb?)?(sxm4?|pcie)?",
    "a100-80gb": r"a[18]00(sxm4?|pcie)?80(gb?)?(sxm4?|pcie)?",
    "h100-80gb": r"h[18]00(sxm5?)?(80(gb?)?)?(sxm5?|hbm3)?",
    "h100-80gb-pcie": r"h[18]00((80(gb?)?)?pcie|pcie80(gb?)?)",
    "h100-nvl": r"h100((94gb?)?nvl|(nvl)?94gb?)",
    "gh200": r"gh200(96gb?|480gb)?",
    "gh200-144gb": r"gh200144gb?(hbm3e)?",
    "h20": r"h20(96gb?)?",
    "h200": r"h200(141gb?)?(sxm5?|nvl)?",
    "b200": r"b200(180gb?)?",
    "gb200": r"gb200(186gb?)?",
    "b300": r"b300(sxm6(ac|pc)?|269gb?)?",
    "gb300": r"gb300(278gb?)?",
    "rtx-pro-6000": r"rtxpro6000(blackwell.*|96gb?)?",
}


def find_gpu_type(name: str, pci_id: int | None = None) -> GpuType | None:
    """The entry for a PCI id, or else for a name as a person or a driver spells it."""
    for gpu in GPU_TYPES.values():
        if pci_id in gpu.pci_ids:
            return gpu
    bare = re.sub(r"[^a-z0-9]", "", name.lower()).removeprefix("nvidia")
    return next((GPU_TYPES[key] for key, pattern in _SPELLINGS.items() if re.fullmatch(pattern, bare)), None)


def gpu_type(name: str) -> GpuType:
    if found := find_gpu_type(name):
        return found
    if "a100" in name.lower():
        raise BadInput(f"'{name}' could be either A100. Write a100-40gb or a100-80gb.")
    raise BadInput(
        f"migload knows no MIG slices of '{name}'.{did_you_mean(name, GPU_TYPES)} "
        "A GPU without MIG has the one slice 'gpu'."
    )


def type_name(name: str, pci_id: int | None = None) -> str:
    """The one spelling of any GPU's type, in the catalogue or not: `l4` for NVIDIA L4."""
    if known := find_gpu_type(name, pci_id):
        return known.name
    return re.sub(r"^((nvidia|tesla)-)+", "", re.sub(r"[\s_-]+", "-", name.strip().lower()))
