import re
import struct
import textwrap

import jax
import numpy as np
import pytest

from nnkit.cli import main
from tests.conftest import ROOT


def run(*arguments):
    """Runs the `nnkit` command in this process, and returns its exit status."""
    with pytest.raises(SystemExit) as stop:
        main(list(map(str, arguments)))
    return stop.value.code


def failure(capsys, *arguments):
    """Runs a command that must fail with one line and no output. Returns its status and line."""
    status = run(*arguments)
    output, report = capsys.readouterr()
    assert not output
    assert re.fullmatch("nnkit: error: .*\n", report)
    return status, report


def text_of(page):
    return (ROOT / page).read_text("utf-8")


def examples_of(page):
    fence = r"^( *)```py\w*\n(.*?)^\1```"
    return [textwrap.dedent(code) for _, code in re.findall(fence, text_of(page), re.S | re.M)]


def run_examples(page):
    """Runs a page's Python blocks in order, in the working directory, and returns their names."""
    names = {}
    for number, block in enumerate(examples_of(page), start=1):
        exec(compile(block, f"{page}, example {number}", "exec"), names)
    return names


def assert_close(actual, expected, tolerance=1e-5):
    """Each leaf is within `tolerance` of the expected leaf's largest magnitude."""
    actual, expected = jax.tree.leaves_with_path(actual), jax.tree.leaves(expected)
    assert len(actual) == len(expected)
    for (path, got), wanted in zip(actual, expected, strict=True):
        got, wanted = np.asarray(got, np.float64), np.asarray(wanted, np.float64)
        assert got.shape == wanted.shape, jax.tree_util.keystr(path)
        error, scale = np.abs(got - wanted).max(initial=0), np.abs(wanted).max(initial=0)
        assert error <= tolerance * scale, f"{jax.tree_util.keystr(path)}: {error} of {scale}"


def noise(seed, *shape, dtype=np.float32):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def kaldi_arrays(source):
    """The float matrices and vectors of a binary Kaldi model or archive, in order."""
    content, arrays, position = source if isinstance(source, bytes) else source.read_bytes(), [], 0
    while match := re.compile(b"F([MV]) \x04").search(content, position):
        layout = "<xixi" if match[1] == b"M" else "<xi"
        shape = struct.unpack_from(layout, content, match.end() - 1)
        start = match.end() - 1 + struct.calcsize(layout)
        arrays.append(np.frombuffer(content, "<f4", np.prod(shape), start).reshape(shape))
        position = start + arrays[-1].nbytes
    return arrays


def kaldi_text(array):
    rows = (" ".join(map(str, row.tolist())) for row in np.atleast_2d(array))
    return " [ " + "\n".join(rows) + " ]\n"


def pad(sequences, fill=np.nan):
    lengths = np.array([len(each) for each in sequences])
    batch = np.full((len(sequences), lengths.max(), sequences[0].shape[1]), fill, np.float32)
    for row, each in zip(batch, sequences, strict=True):
        row[: len(each)] = each
    return batch, lengths
