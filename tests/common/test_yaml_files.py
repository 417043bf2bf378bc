import pytest
from hypothesis import given
from hypothesis import strategies as st

from migload.common.errors import BadInput
from migload.common.yaml_files import dump_yaml, read_yaml


def read(folder, content):
    path = folder / "file.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_yaml(path).content


def test_words_that_old_yaml_converts_stay_text(tmp_path):
    assert read(tmp_path, "on: no\nat: 1:30\nn: 1e3\nv: '1'") == {
        "on": "no",
        "at": "1:30",
        "n": 1000,
        "v": "1",
    }


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_any_usual_encoding_reads_the_same(tmp_path, encoding):
    assert read(tmp_path, "a: é\r\n\r\nb: 2\r\n".encode(encoding)) == {"a": "é", "b": 2}


def test_a_duplicate_key_names_both_lines(tmp_path):
    with pytest.raises(BadInput, match=r"line 3: 'a' is given twice, first on line 1"):
        read(tmp_path, "a: 1\nb: 2\na: 3")


def test_merge_keys_may_be_overridden(tmp_path):
    assert read(tmp_path, "a: &a {x: 1, y: 2}\nb: {<<: *a, y: 3}")["b"] == {"x": 1, "y": 3}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (
            "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1},' * 9}]\n" for n in range(1, 10)),
            "aliases",
        ),
        ("a: &a [*a]", "nested"),
        ("[" * 5000, "nested"),
        ("a:\n\tb: 1", "Indent with spaces"),
    ],
    ids=["bomb", "loop", "deep", "tab"],
)
def test_files_past_the_limits_are_refused(tmp_path, content, cause):
    with pytest.raises(BadInput, match=cause):
        read(tmp_path, content)


@given(st.text() | st.sampled_from(["1e3", "null", "true", "012", "<<", "a: b", "1_000"]))
def test_any_name_stays_text(tmp_path_factory, name):
    assert read(tmp_path_factory.mktemp("yaml"), dump_yaml({"key": [name]})) == {"key": [name]}
