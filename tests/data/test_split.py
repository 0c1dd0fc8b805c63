import pytest

from raymega.data.split import parse_split, split_documents
from raymega.errors import ConfigError
from tests.shared import golden


def ranges(text, num_documents):
    return list(split_documents(parse_split(text), num_documents).values())


def test_matches_current_megatron():
    for case in golden("splits.json")["cases"]:
        expected = [range(*(bounds or (0, 0))) for bounds in case["current"]]
        assert ranges(case["split"], case["n"]) == expected, case


@pytest.mark.parametrize(
    ("text", "num_documents", "sizes"),
    [("949,50,1", 1500, [1424, 74, 2]), ("0.9/0.1", 20, [18, 2, 0]), ("100", 7, [7, 0, 0]), ("8, 0, 2", 10, [8, 0, 2])],
)
def test_sizes(text, num_documents, sizes):
    assert [len(part) for part in ranges(text, num_documents)] == sizes


@pytest.mark.parametrize("text", ["0,0,0", "-1,1,0", "2,-1", "1,1,1,1", "most,some", "", "1,,1", "nan,1", "inf", "0,1"])
def test_a_malformed_string_is_refused(text):
    with pytest.raises(ConfigError, match=r"data\.split"):
        parse_split(text)
