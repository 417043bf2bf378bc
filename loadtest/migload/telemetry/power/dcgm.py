"""Power samples from dcgm-exporter, for a GPU in another host."""

import http.client
import math
import time
import urllib.request
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

from prometheus_client.parser import text_string_to_metric_families

from migload.common.errors import BadInput, CannotMeasure
from migload.telemetry.power.remote_gpus import pick_gpus

_TIMEOUT_S = 3.0
# A Service hands each connection to any node's exporter. Two nodes would pass for one once in 2,000 times.
_TRIES = 12
_MAX_PAGE_BYTES = 16 << 20
# DCGM marks a value that it could not read with a number near the top of its type.
_BLANK_32, _BLANK = 0x7FFFFFF0, 2.0**47

_GPU_FIELDS = {
    "DCGM_FI_DEV_POWER_USAGE": ("power_w", 1.0),
    "DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION": ("energy_j", 0.001),
    "DCGM_FI_DEV_SM_CLOCK": ("sm_clock_mhz", 1.0),
    "DCGM_FI_DEV_MEM_CLOCK": ("memory_clock_mhz", 1.0),
    "DCGM_FI_DEV_GPU_TEMP": ("temperature_c", 1.0),
    "DCGM_FI_DEV_CLOCK_THROTTLE_REASONS": ("clock_events", 1.0),
    "DCGM_FI_DEV_CLOCKS_EVENT_REASONS": ("clock_events", 1.0),
}
_INSTANCE_FIELDS = {
    "DCGM_FI_DEV_FB_USED": "memory_used_mib",
    "DCGM_FI_PROF_GR_ENGINE_ACTIVE": "engine_active",
    "DCGM_FI_PROF_SM_ACTIVE": "sm_active",
    "DCGM_FI_PROF_SM_OCCUPANCY": "sm_occupancy",
    "DCGM_FI_PROF_PIPE_TENSOR_ACTIVE": "tensor_active",
    "DCGM_FI_PROF_DRAM_ACTIVE": "dram_active",
}


def parse_dcgm(text: str) -> list[dict[str, Any]]:
    """A row for each physical GPU. Under MIG, every instance's line repeats the whole GPU's figures."""
    rows: dict[str, dict[str, Any]] = {}
    for sample in (s for family in text_string_to_metric_families(text) for s in family.samples):
        # The parser appends `_total` to whatever is declared a counter.
        field = sample.name.upper().removesuffix("_TOTAL")
        labels = {key.lower(): value for key, value in sample.labels.items()}
        gpu, instance = labels.get("uuid") or labels.get("gpu"), labels.get("gpu_i_id")
        if field in _GPU_FIELDS:
            name, scale = _GPU_FIELDS[field]
        elif field in _INSTANCE_FIELDS:
            name, scale = (f"instance{instance}_" if instance else "") + _INSTANCE_FIELDS[field], 1.0
        else:
            continue
        blank = _BLANK if name == "energy_j" else _BLANK_32
        if gpu and math.isfinite(sample.value) and 0 <= sample.value < blank:
            index = labels.get("gpu", "")
            row = rows.setdefault(gpu, {"gpu": gpu, "gpu_index": int(index) if index.isdecimal() else None})
            if not instance or name not in row:
                row[name] = sample.value * scale
    return [row for row in rows.values() if "power_w" in row or "energy_j" in row]


class DcgmSource:
    name = "dcgm"
    period_s = 0.5

    def __init__(self, url: str, gpus: Sequence[int | str]) -> None:
        try:
            parts = urlsplit(url)
            self._url = (parts if parts.path.strip("/") else parts._replace(path="/metrics")).geturl()
        except ValueError as error:
            raise BadInput(f"'{url}' is not a URL. Write it like http://gpu-host:9400/metrics.") from error
        rows = self._scrape()
        if not rows:
            raise CannotMeasure(
                f"{self._url} has no DCGM_FI_DEV_POWER_USAGE. Check that it is dcgm-exporter's page, "
                "and that its list of counters has that field."
            )
        offered = {row["gpu"]: row["gpu_index"] for row in rows}
        if any(offered.keys().isdisjoint(row["gpu"] for row in self._scrape()) for _ in range(_TRIES - 1)):
            raise BadInput(
                f"{self._url} answers for several nodes in turn, as a Service does. Give 'power.url' the "
                "address of the exporter's pod on your servers' node."
            )
        self._gpus = pick_gpus(offered, gpus, self._url)
        by_uuid = gpus and not any(str(name).isdecimal() for name in gpus)
        if "svc" in (parts.hostname or "").split(".") and not by_uuid:
            raise BadInput(
                f"{self._url} is a Service, which may lead to another node than your servers'. It shows "
                f"{', '.join(self._gpus)}. Name your GPUs by UUID, as nvidia-smi -L in their pod gives them."
            )

    def read(self) -> list[dict[str, Any]]:
        rows = self._scrape()
        return [row | {"time_ns": time.monotonic_ns()} for row in rows if row["gpu"] in self._gpus]

    def _scrape(self) -> list[dict[str, Any]]:
        try:
            with urllib.request.urlopen(self._url, timeout=_TIMEOUT_S) as response:
                page = response.read(_MAX_PAGE_BYTES)
            return parse_dcgm(page.decode("utf-8-sig", errors="replace").replace("\r", ""))
        except (OSError, http.client.HTTPException) as error:
            cause = getattr(error, "reason", error)
            raise CannotMeasure(
                f"Cannot reach dcgm-exporter at {self._url}: {cause}. Check 'power.url'."
            ) from error
        except (ValueError, IndexError) as error:
            raise CannotMeasure(f"{self._url} is not Prometheus metrics. Check 'power.url'.") from error

    def begin(self) -> None:
        """Nothing is kept from one recording to the next."""

    def close(self) -> None:
        """Each scrape has its own connection."""
