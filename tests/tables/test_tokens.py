import gzip
import re
import struct
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from nnkit._core.errors import InputError
from nnkit.tables import open_input, open_output, parse_boolean, read_counts, read_table, source
from tests.tables.samples import MATRICES, SAMPLES, write

FIELDS = [
    ("token", "<Dim>"),
    ("integer", -32),
    ("number", 0.125),
    ("boolean", True),
    ("boolean", False),
    ("integers", [10, -1]),
    ("integers", []),
    ("pairs", [(1, -2), (3, 4)]),
    ("vector", np.float32([1 / 3, np.inf, np.nan])),
    ("matrix", MATRICES["long"][:3].T),
    ("token", "</End>"),
]
HUGE = b"\0BFM " + struct.pack("<bibi", 4, 2**31 - 1, 4, 2**31 - 1) + bytes(10)


def write_fields(name, binary):
    with open_output(name, binary=binary) as writer:
        for method, value in FIELDS:
            getattr(writer, method)(value)


def read_fields(name):
    with open_input(name) as reader:
        return [(reader.peek(), getattr(reader, method)())[1] for method, _ in FIELDS]


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("name", ["model", "model.gz"])
@pytest.mark.parametrize("chunk", [1, 7, source.CHUNK_BYTES])
def test_fields_come_back_exactly(binary, name, chunk, monkeypatch):
    monkeypatch.setattr(source, "CHUNK_BYTES", chunk)
    write_fields(name, binary)
    np.testing.assert_equal(read_fields(name), [value for _, value in FIELDS])


def test_lines_between_tokens():
    Path("a").write_bytes(b"\xef\xbb\xbf<Nnet3>\r\nnode a\r\n\r\n" + b" " * 20000 + b"<End>\n")
    with open_input("a") as reader:
        assert not reader.accept("<Nnet>")
        assert reader.expect("<Nnet>", "<Nnet3>") == "<Nnet3>"
        assert reader.peek() == "node"
        assert [reader.line() for _ in range(3)] == ["", "node a", ""]
        assert reader.accept("<End>")
        assert reader.at_end()


@pytest.mark.parametrize(
    ("content", "method", "message"),
    [
        (b"", "token", "at byte 0, expected a token, found the end of the file"),
        (b"", "line", "at byte 0, expected a line"),
        (b"  1.5", "integer", "at byte 2, expected an integer, found '1.5'"),
        (b"2147483648", "integer", "at byte 0, expected an integer"),
        (b"\0B\4\1", "integer", "at byte 2, expected an integer, found the end"),
        (b"[ 1 2\n 3 x ]", "matrix", "at byte 9, expected a number, found 'x'"),
        (b"[ 1 2\n 3 ]", "matrix", "at byte 0, expected a matrix with rows of one length"),
        (b"[ 1 2 <Bias>", "vector", "at byte 6, expected ] to close a vector"),
        (b"[\n 1 2 ]", "vector", "at byte 0, expected a vector on one line"),
        (b"\0BFV \4\0\0\0\0", "matrix", "at byte 2, expected a matrix (FM, DM, CM, CM2, CM3)"),
        (b"\0BFV \4\xff\xff\xff\xff", "vector", "at byte 5, expected the size of a vector"),
        (HUGE, "matrix", "at byte 15, expected 18,446,744,056,529,682,436 bytes"),
        (gzip.compress(HUGE, mtime=0), "matrix", "at byte 15, a 2147483647 x 2147483647 matrix"),
        (gzip.compress(b"1 2", mtime=0)[:-8] + bytes(8), "integer", "cannot be read after byte"),
    ],
)
def test_errors_say_where_and_what(content, method, message):
    Path("bad").write_bytes(content)
    with pytest.raises(InputError, match=re.escape(f"bad: {message}")), open_input("bad") as reader:
        getattr(reader, method)()


def test_a_large_matrix_is_not_copied():
    matrix = np.arange(1 << 20, dtype=np.float32).reshape(1024, -1)
    with open_output("big") as writer:
        writer.matrix(matrix)
    tracemalloc.start()
    with open_input("big") as reader:
        found = reader.matrix()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1.2 * matrix.nbytes
    np.testing.assert_array_equal(found, matrix)


def count_refusals(path, read, tries=120):
    """Reads damaged copies of a file. Any error but nnkit's own fails the test."""
    original, rng, refused = Path(path).read_bytes(), np.random.default_rng(0), 0
    patches = [b"", b"\xff\xff\xff\x7f", b"\xff" * 4, bytes(4), b"[", b"]", b"\n", b"1e999", b" "]
    for _ in range(tries):
        start = rng.integers(min(len(original), rng.choice([30, 10000])))
        patch = [*patches, rng.bytes(1), rng.bytes(4)][rng.integers(len(patches) + 2)]
        rest = start + rng.choice([0, 1, len(patch), len(original)])
        Path(path).write_bytes(original[:start] + patch + original[rest:])
        try:
            read()
        except InputError:
            refused += 1
    return refused


@pytest.mark.filterwarnings("error")
class TestMutations:
    @pytest.mark.parametrize("binary", [True, False])
    def test_fields(self, binary):
        write_fields("model", binary)
        assert count_refusals("model", lambda: read_fields("model"), tries=400)

    @pytest.mark.parametrize("specifier", ["ark:a", "ark,t:a", "ark:a.gz"])
    @pytest.mark.parametrize("kind", SAMPLES)
    def test_archives(self, specifier, kind):
        write(specifier, SAMPLES[kind], kind)
        assert count_refusals(specifier.split(":")[1], lambda: list(read_table(specifier, kind)))

    @pytest.mark.parametrize("form", ["CM", "CM2", "CM3"])
    def test_compressed_archives(self, form):
        write("ark:a", MATRICES, compress=form)
        assert count_refusals("a", lambda: list(read_table("ark:a")))

    def test_scripts(self):
        write("ark:a.ark", MATRICES)
        Path("a.scp").write_text("a a.ark:5[1:2,0:3]\nb a.ark:5\n")
        assert count_refusals("a.scp", lambda: list(read_table("scp:a.scp")), tries=400)


def test_counts_are_finite_and_not_negative():
    Path("counts").write_text("[ 0 1.5 3 ]\n")
    np.testing.assert_array_equal(read_counts("counts"), np.array([0, 1.5, 3]), strict=True)
    for text in "[ 0 0 ]", "[ -1 3 ]", "[ inf 1 ]", "[ nan 1 ]", "[ ]":
        Path("counts").write_text(text)
        with pytest.raises(InputError, match="counts: expected finite frame counts"):
            read_counts("counts")


def test_kaldis_booleans():
    words = "True", "t", "1", "", "FALSE", "f", "0", "yes"
    assert [*map(parse_boolean, words)] == [True] * 4 + [False] * 3 + [None]
