import signal
import sys

import pytest

from migload.common.files import Record
from migload.scenario.files import build_scenario, scenario_content
from migload.scenario.schema import Scenario


class Holder(Record):
    scenario: Scenario


@pytest.mark.parametrize("arrivals", ["poisson", {"trace": {"file": "a.csv", "start": "5s"}}])
@pytest.mark.parametrize(
    "dump",
    [
        scenario_content,
        lambda scenario: scenario.model_dump_json(),
        lambda scenario: Holder(scenario=scenario).model_dump(mode="json"),
    ],
)
def test_ctrl_c_while_a_scenario_is_serialised_stays_an_interruption(arrivals, dump):
    scenario = build_scenario({"workloads": [{"model": "m", "rate": 1, "arrivals": arrivals}], "duration": 5})

    def interrupt(frame, *_):
        if frame.f_code.co_name == "format_seconds":
            signal.raise_signal(signal.SIGINT)

    before = sys.gettrace()
    sys.settrace(interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            dump(scenario)
    finally:
        sys.settrace(before)
