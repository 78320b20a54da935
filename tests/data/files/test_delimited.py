"""Small tables of text, in each layout that is read and each that is refused."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jaxcca import InputError
from jaxcca.cli.fit_options import FitOptions
from jaxcca.cli.reading import Reader
from jaxcca.cli.study import read_study

TABLE = [[1.5, -2, 30], [4, 5.25, 6]]


def read_as_view(path):
    return read_study(Reader(), FitOptions(None, path, path)).inputs[0]


@pytest.fixture
def write(tmp_path):
    def write(content, name="file"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


@pytest.mark.parametrize(
    "content",
    [
        "1.5,-2,30\n4,5.25,6\n",
        "a,b,c\n1.5,-2,30\n4,5.25,6\n",
        "a;b;c\r\n1,5;-2;30\r\n4;5,25;6\r\n",
        "a b\tc\td\n1.5\t-2\t30\n4\t5.25\t6\n",
        "# from savetxt\n 1.5e0  -2  30\n 4 5.25 6\n",
        '\ufeff"a, b","c","d"\n"1.5","-2","30"\n"4","5.25","6"',
        "Results,,\n,,\na,b,c\n1.5,-2,30\n\n4,5.25,6\n\n",
        "a,b,c,\n1.5,-2,30,\n4,5.25,6,\n",
        ",0,1,2\n0,1.5,-2,30\n1,4,5.25,6\n",
        'a,"b\nb",c\n１．５,-2,30\n4,5.25,6\n',
        '"a" "b" "c"\n"r1" 1.5 -2 30\n"r2" 4 5.25 6\n',
    ],
)
def test_tables(write, content):
    assert_array_equal(np.asarray(read_as_view(write(content))), TABLE)


@pytest.mark.parametrize("cell", ["1,200.5", "1.200,5", "1\u00a0200,5"])
def test_thousands_separators_that_can_be_nothing_else(write, cell):
    assert_array_equal(read_as_view(write(f"{cell};2\n3;4\n")), [[1200.5, 2], [3, 4]])


def test_names_and_row_labels_are_kept(write):
    table = read_as_view(write(",2020,b\nann,1,2\nbo,3,4\n"))
    assert (list(table.columns), list(table.index)) == (["2020", "b"], ["ann", "bo"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b\n1,2\n3,\n", r"line 3, column 2 \(b\): ''"),
        ("a,b\n1,2\n3,NaN\n", "line 3"),
        ("NA,2\n3,4\n", "line 1, column 1"),
        ("a,b\n1,2\n3,4,5\n6,7\n", "line 3: expected 2 cells, found 3"),
        ('a,b\n"1,234",2\n987,4\n', "thousands"),
        ('a,b\n"1,234",2\n"5,678",4\n', "thousands"),
        (",a,b\np,1,2\nq,3,4\nr,5,6\ns,7,8\nTotal,16,20\n", "total"),
        ("1,2,3\n" + "4,5\n" * 6, "line 2: expected 3 cells, found 2"),
        ("a,b\n", "no rows"),
        ("Two dogs run.\nA man sits on a bench.\n", "--text"),
    ],
)
def test_unreadable_tables(write, content, message):
    with pytest.raises(InputError, match=message):
        read_as_view(write(content))


def test_npy_is_read_without_pickle(tmp_path):
    np.save(tmp_path / "x.npy", TABLE)
    assert_array_equal(read_as_view(tmp_path / "x.npy"), TABLE)
    np.save(tmp_path / "x.npy", np.array([{}]))
    with pytest.raises(InputError, match="of numbers"):
        read_as_view(tmp_path / "x.npy")
