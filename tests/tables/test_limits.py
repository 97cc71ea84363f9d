"""A few bytes cannot ask for gigabytes."""

import gzip
import struct
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from nnkit import InputError
from nnkit.tables import open_input, read_table, reader, source
from tests.helpers import noise
from tests.tables.samples import assert_holds, write

MILLIONS = struct.pack("<bi", 4, 500_000_000)


@pytest.mark.parametrize(
    ("header", "method"),
    [
        (b"FM " + struct.pack("<bibi", 4, 30_000, 4, 30_000), "matrix"),
        (b"CM3 " + struct.pack("<ffii", 0, 1, 30_000, 30_000), "matrix"),
        (b"CM " + struct.pack("<ffii", 0, 1, 30_000, 30_000), "matrix"),
        (b"DV " + MILLIONS, "vector"),
        (MILLIONS, "integers"),
        (MILLIONS, "pairs"),
    ],
)
@pytest.mark.parametrize("name", ["plain", "zipped", "cat plain /dev/zero |"])
def test_a_header_is_refused_before_its_values_are_read(header, method, name):
    Path("plain").write_bytes(b"\0B" + header)
    Path("zipped").write_bytes(gzip.compress(b"\0B" + header + bytes(8 << 20), 1))
    tracemalloc.start()
    try:
        with (
            pytest.raises(InputError, match=r"limit of|at most|before the end"),
            open_input(name, allow_commands=True) as tokens,
        ):
            getattr(tokens, method)()
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("specifier", "kind"),
    [
        ("ark:echo 'a ['; yes 0 |", "matrix"),
        ("ark:echo a; yes '' |", "matrix"),
        ("ark:yes 1 | tr '\\n' ' ' |", "integers"),
        ("scp:yes | tr -d '\\n' |", "matrix"),
    ],
)
def test_endless_text_is_refused(monkeypatch, specifier, kind):
    monkeypatch.setattr(source, "MAX_STREAMED_TEXT_BYTES", 100_000)
    monkeypatch.setattr(reader, "MAX_LINE_BYTES", 100_000)
    with pytest.raises(InputError, match="the limit of 100,000 bytes"):
        next(read_table(specifier, kind, allow_commands=True))


@pytest.mark.parametrize("form", ["ark", "ark,t"])
def test_a_plain_file_holds_a_matrix_of_any_size(monkeypatch, form):
    monkeypatch.setattr(source, "MAX_STREAMED_VALUES", 10)
    monkeypatch.setattr(source, "MAX_STREAMED_TEXT_BYTES", 10)
    write(f"{form}:a", table := {"a": noise(0, 5000, 5)})
    assert_holds("ark:a", table)


def test_a_long_compressed_matrix_is_the_same_in_parts():
    """Over 2**24 codes, made by repeating each column's."""
    write("ark:a", {"a": noise(0, 101, 7)}, compress="CM")
    short, content, repeats = dict(read_table("ark:a"))["a"], Path("a").read_bytes(), 23_731
    header = content[: -101 * 7].replace(
        struct.pack("<ii", 101, 7), struct.pack("<ii", 101 * repeats, 7)
    )
    codes = np.frombuffer(content[-101 * 7 :], np.uint8).reshape(7, 101)
    Path("a").write_bytes(header + np.tile(codes, repeats).tobytes())
    assert (dict(read_table("ark:a"))["a"].reshape(repeats, 101, 7) == short).all()
