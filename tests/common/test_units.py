import pytest
from hypothesis import given
from hypothesis import strategies as st

from migload.common.errors import BadInput
from migload.common.units import format_seconds, parse_rate, parse_seconds, parse_share, parse_watts


@pytest.mark.parametrize("text", ["50ms", "50 ms", "0.05s", " 50MS ", "5e1ms", "50000us", ".05 seconds"])
def test_spellings_of_one_duration_agree(text):
    assert parse_seconds(text) == 0.05


def test_compound_durations_add_up():
    assert parse_seconds("1h30m") == 5400


def test_a_bare_number_asks_for_its_unit():
    with pytest.raises(BadInput, match="50ms or 50s"):
        parse_seconds(50)


@pytest.mark.parametrize("text", ["", "-1s", "5 parsecs", "nan", "1e999s", "1,5s", "ms"])
def test_what_is_no_duration_is_refused(text):
    with pytest.raises(BadInput):
        parse_seconds(text)


def test_other_quantities():
    assert (parse_rate("1e3"), parse_rate("2k/s"), parse_share("1%"), parse_watts("0.5 kW")) == (
        1000,
        2000,
        0.01,
        500,
    )


@given(st.floats(1e-9, 1e7))
def test_a_formatted_duration_reads_back_exactly(seconds):
    assert parse_seconds(format_seconds(seconds)) == seconds


@given(st.text("0123456789.e+-msh %", max_size=12))
def test_any_text_is_a_number_or_a_clear_error(text):
    for parse in (parse_seconds, parse_rate, parse_share):
        try:
            assert parse(text) >= 0
        except BadInput as error:
            assert text in str(error)
