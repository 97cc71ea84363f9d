from pathlib import Path

import numpy as np
import pytest

from nnkit.tables import open_input, open_output, read_table
from tests.tables.samples import MATRICES, SAMPLES, assert_holds, write

COPIERS = {"matrix": "copy-matrix", "vector": "copy-vector", "integers": "copy-int-vector"}


@pytest.mark.parametrize("kind", COPIERS)
def test_kaldi_copies_tables_between_binary_and_text(kaldi, kind):
    write("ark,scp:ours.ark,ours.scp", SAMPLES[kind], kind)
    write("ark,t:ours.txt", SAMPLES[kind], kind)
    kaldi(COPIERS[kind], "ark:ours.txt", "ark:theirs.ark")
    assert Path("theirs.ark").read_bytes() == Path("ours.ark").read_bytes()
    kaldi(COPIERS[kind], "scp:ours.scp", "ark,scp,t:theirs.txt,theirs.scp")
    for specifier in ("ark:theirs.txt", "scp:theirs.scp"):
        assert_holds(specifier, SAMPLES[kind], kind, rtol=0 if kind == "integers" else 1e-6)


def test_doubles(kaldi):
    write("ark:in.ark", {"a": MATRICES["long"].astype(np.float64)})
    kaldi("compute-cmvn-stats", "ark:in.ark", "ark:out.ark")
    ((_, statistics),) = read_table("ark:out.ark")
    assert statistics.dtype == np.float64
    np.testing.assert_allclose(statistics[0], [*MATRICES["long"].sum(0, np.float64), 40])


@pytest.mark.parametrize(("method", "form"), [(1, True), (2, "CM"), (3, "CM2"), (5, "CM3")])
def test_compression(kaldi, method, form):
    write("ark:plain.ark", MATRICES)
    options = "--compress=true", f"--compression-method={method}"
    kaldi("copy-feats", *options, "ark:plain.ark", "ark:theirs.ark")
    kaldi("copy-matrix", "ark:theirs.ark", "ark:theirs_plain.ark")
    expected = dict(read_table("ark:theirs_plain.ark"))
    assert_holds("ark:theirs.ark", expected, atol=1e-5)
    write("ark:ours.ark", MATRICES, compress=form)
    assert Path("ours.ark").stat().st_size == Path("theirs.ark").stat().st_size
    kaldi("copy-matrix", "ark:ours.ark", "ark:ours_plain.ark")
    assert_holds("ark:ours_plain.ark", expected)


def test_an_empty_compressed_matrix_does_not_spoil_the_next_key(kaldi):
    table = {"empty": np.zeros((0, 0), np.float32), "next": np.ones((1, 1), np.float32)}
    write("ark:ours.ark", table, compress=True)
    kaldi("copy-feats", "--compress=true", "ark:ours.ark", "ark:theirs.ark")
    assert Path("theirs.ark").read_bytes().startswith(b"empty \0BCM ")
    assert_holds("ark:theirs.ark", table)


def test_ranges(kaldi):
    write("ark:a.ark", MATRICES)
    ranges = ["0:0", "3:9", "3:9,1:2", ":,4:4", "38:42", ":"]
    Path("a.scp").write_text("".join(f"k{each} a.ark:5[{each}]\n" for each in ranges))
    kaldi("copy-matrix", "scp:a.scp", "ark:theirs.ark")
    assert_holds("scp:a.scp", dict(read_table("ark:theirs.ark")))


@pytest.mark.parametrize("binary", [True, False])
def test_single_files(kaldi, binary):
    with open_output("ours.mat", binary=binary) as writer:
        writer.matrix(MATRICES["long"])
    kaldi("copy-matrix", f"--binary={str(not binary).lower()}", "ours.mat", "theirs.mat")
    with open_input("theirs.mat") as reader:
        assert reader.binary != binary
        np.testing.assert_allclose(reader.matrix(), MATRICES["long"], rtol=1e-6)
        assert reader.at_end()


@pytest.mark.parametrize("shape", [(9, 257), (300, 600), (2000, 1)])
def test_wide_and_tall_compressed_matrices(kaldi, shape):
    write("ark:plain.ark", {"a": np.random.default_rng(0).normal(size=shape).astype(np.float32)})
    kaldi("copy-feats", "--compress=true", "ark:plain.ark", "ark:theirs.ark")
    kaldi("copy-matrix", "ark:theirs.ark", "ark:theirs_plain.ark")
    assert_holds("ark:theirs.ark", dict(read_table("ark:theirs_plain.ark")), atol=1e-5)
