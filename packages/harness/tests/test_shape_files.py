import pytest

from opstrata.harness.calls.shape_files import from_file
from opstrata.harness.errors import UsageError


@pytest.fixture
def read(tmp_path):
    """The token counts in a file, and what was said of it."""

    def read(text, encoding="utf-8"):
        said = []
        (tmp_path / "s.csv").write_text(text, encoding=encoding)
        shapes = from_file(tmp_path / "s.csv", {"tokens": 1, "hidden": 1}, said.append)
        return [shape["tokens"] for shape in shapes], said

    return read


@pytest.mark.parametrize(
    ("text", "tokens", "rows"),
    [
        ("name,tokens\na,1\nb,4\nGrand Total:,5\n", [1, 4], [4]),
        ("tokens,hidden\n1,8\n2,8\nTOTAL,16\n", [1, 2], [4]),
        (",tokens\n,1\n,2\nSum,3", [1, 2], [4]),
        ("name,tokens\na,1\nb,2\nsubtotal,3\nc,4\nsubtotal,4\ntotal,7\n", [1, 2, 4], [4, 6, 7]),
    ],
)
def test_a_row_that_is_the_sum_of_the_others_is_left_out_aloud(read, text, tokens, rows):
    found, said = read(text)
    assert found == tokens
    assert [int(each.partition("row ")[2].split()[0]) for each in said] == rows


@pytest.mark.parametrize("name", ["median", "mean", "average", "total", "sum"])
def test_a_name_alone_loses_no_row(read, name):
    assert read(f"name,tokens\nshortest,1\np99,9\n{name},5\n") == ([1, 9, 5], [])


def test_a_total_that_does_not_add_up_and_is_no_shape_is_refused(read):
    with pytest.raises(UsageError, match="row 4: tokens: 'Total' is not a whole number"):
        read("tokens,hidden\n1,8\n2,8\nTotal,17\n")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-32", "cp1252"])
def test_each_usual_encoding_gives_the_same_shapes(read, encoding):
    assert read("name,tokens\ncafé,3\n", encoding) == ([3], [])
