import signal
import sys

import pytest

from migload.scenario.files import build_scenario, scenario_content


@pytest.mark.parametrize("arrivals", ["poisson", {"trace": {"file": "a.csv", "start": "5s"}}])
def test_ctrl_c_while_a_scenario_is_serialised_stays_an_interruption(arrivals):
    scenario = build_scenario({"workloads": [{"model": "m", "rate": 1, "arrivals": arrivals}]})

    def interrupt(frame, *_):
        if frame.f_code.co_name == "format_seconds":
            signal.raise_signal(signal.SIGINT)

    before = sys.gettrace()
    sys.settrace(interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            scenario_content(scenario)
    finally:
        sys.settrace(before)
