"""Lines are read in any encoding and with any line ends, or the error names the cause."""

import gzip

import pytest

import jaxcca
from jaxcca import InputError
from jaxcca.data.files.lines import parallel, read_lines

LINES = ["Größe\u2028und\x85Form", "", "zwei\x0cHunde"]


def read_parallel(paths):
    return parallel(paths, list(map(read_lines, paths)))


@pytest.fixture
def write(tmp_path):
    def write(content, name="file"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_line_ends_and_encodings(write, end, encoding):
    assert read_lines(write(end.join(LINES).encode(encoding))) == LINES
    assert read_lines(write(gzip.compress((end.join(LINES) + end).encode(encoding)))) == LINES


@pytest.mark.parametrize(
    ("word", "encoding"), [("Größe", "cp1252"), ("Собака", "cp1251"), ("Mädchen", "mac_roman"), ("犬です", "shift_jis")]
)
def test_text_that_is_not_unicode_needs_its_encoding(write, word, encoding):
    file = write(f"{word},b\n1.5,2\n".encode(encoding))
    for read in (read_lines, jaxcca.data.read_table):
        with pytest.raises(InputError, match=r"line 1.*--encoding"):
            read(file)
    assert read_lines(file, encoding)[0] == f"{word},b"
    assert jaxcca.data.read_table(file, encoding=encoding).columns[0] == word


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"abcd\0\1", "binary"),
        ("ü\nb".encode() + b"\xff", "line 2"),
        (gzip.compress(b"a long line", mtime=0)[:-5], "damaged gzip"),
    ],
)
def test_unreadable_text(write, content, message):
    with pytest.raises(InputError, match=message):
        read_lines(write(content))


def test_parallel_files(write):
    assert read_parallel([write("a\n\n", "x"), write("c\nd\n\n\n", "y")]) == [["a", ""], ["c", "d"]]
    assert read_parallel([write("a\n\n", "x"), write("c\n\n", "y")]) == [["a"], ["c"]]
    with pytest.raises(InputError, match=r"x has 2, .*y has 3"):
        read_parallel([write("a\nb\n", "x"), write("a\nb\nc\n", "y")])
