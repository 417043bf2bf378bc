"""`backend: "emulated"`: hold each batch for the time that a profile gives, and return the input."""

import json
import time
from typing import Any

import triton_python_backend_utils as pb_utils

# A sleep ends late by the timer's slack and the wake-up. That much is learnt and slept less, which keeps
# the mean true without spinning. A longer delay is a busy machine, and says nothing of the next sleep.
_MAX_LATENESS_S = 0.0005
_LEARNING_RATE = 0.1


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        parameters = json.loads(args["model_config"])["parameters"]
        self.hold_s: list[float] = json.loads(parameters["migload.hold_s"]["string_value"])
        self.lateness_s = 0.0

    def execute(self, requests: list[Any]) -> list[Any]:
        started = time.perf_counter()
        arrays = [request.inputs()[0].as_numpy() for request in requests]
        responses = [pb_utils.InferenceResponse([pb_utils.Tensor("OUTPUT", array)]) for array in arrays]
        wake_at = started + self.hold_s[sum(map(len, arrays)) - 1] - self.lateness_s
        if (left_s := wake_at - time.perf_counter()) > 0:
            time.sleep(left_s)
            late_s = min(time.perf_counter() - wake_at, _MAX_LATENESS_S)
            self.lateness_s += _LEARNING_RATE * (late_s - self.lateness_s)
        return responses
