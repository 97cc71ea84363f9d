"""Ranges and offsets in the name of one file."""

from pathlib import Path

import numpy as np
import pytest

from nnkit import InputError
from nnkit.tables import open_input, open_output
from tests.helpers import noise
from tests.tables.samples import write

MATRIX = noise(0, 20, 4)


def matrix(name):
    with open_input(name) as reader:
        return reader.matrix()


@pytest.mark.parametrize("form", ["binary", "text", "compressed"])
def test_a_range_selects_what_kaldis_does(kaldi, form):
    specifier = "ark,t:x.ark" if form == "text" else "ark:x.ark"
    write(specifier, {"a": MATRIX}, compress=form == "compressed")
    for ranges in "3:5", "0:0,1:3", ":,2:2", "18:22":
        kaldi("copy-matrix", f"x.ark:2[{ranges}]", "theirs")
        np.testing.assert_allclose(matrix(f"x.ark:2[{ranges}]"), matrix("theirs"), atol=1e-5)


def test_a_range_needs_no_offset_and_may_be_a_vectors():
    with open_output("m.gz") as writer:
        writer.matrix(MATRIX)
    np.testing.assert_array_equal(matrix("m.gz[3:5,1:2]"), MATRIX[3:6, 1:3], strict=True)
    write("ark:v", {"a": MATRIX[0]}, "vector")
    with open_input("v:2[1:2]") as reader:
        np.testing.assert_array_equal(reader.vector(), MATRIX[0, 1:3], strict=True)


def test_a_file_may_have_brackets_in_its_name():
    with open_output("m[0:1]") as writer:
        writer.matrix(MATRIX)
    np.testing.assert_array_equal(matrix("m[0:1]"), MATRIX)


def test_a_range_that_selects_nothing_is_refused():
    write("ark:x.ark", {"a": MATRIX})
    for ranges in "5:3", "0:2000000000", "0:1,0:4", "x":
        with pytest.raises(InputError, match=rf"x\.ark: \[{ranges}\] is not a range"):
            matrix(f"x.ark:2[{ranges}]")
    Path("model").write_text("<Nnet> </Nnet>")
    with pytest.raises(InputError, match="expected a matrix"), open_input("model[0:1]") as reader:
        reader.expect("<Nnet>")


def test_a_script_that_points_into_an_archive_cannot_be_written_to():
    write("ark,scp:x.ark,x.scp", {"a": MATRIX})
    with pytest.raises(InputError, match=r"x\.scp:1: x\.ark:2 is a place inside a file"):
        write("scp:x.scp", {"a": MATRIX})
    assert {each.name for each in Path().iterdir()} == {"x.ark", "x.scp"}


def test_an_archive_and_its_script_are_not_one_file_by_a_link():
    Path("link").symlink_to("x.ark")
    with pytest.raises(InputError, match="are the same file"):
        write("ark,scp:x.ark,link", {"a": MATRIX})
