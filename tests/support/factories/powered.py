"""A model to train whose speed and energy follow the stand-in GPU's clock."""

import runpy
import time
from pathlib import Path

# The seconds and joules of a step. 0 is the unlocked clock, and the cheapest clock is too slow.
COST = {0: (0.040, 8), 1200: (0.042, 3), 600: (0.200, 0.5)}


def build():
    here = Path(__file__).parent
    nets, nvml = runpy.run_path(f"{here}/nets.py"), runpy.run_path(f"{here.parent}/nvml.py")
    nets["pretend_cuda"]()
    gpu, net = nvml["attach"]().gpus[0], nets["plain"]()

    def work(*_):
        seconds, joules = COST[gpu.locked_mhz]
        time.sleep(seconds)
        gpu.work_j += joules

    net.register_forward_pre_hook(work)
    return net
