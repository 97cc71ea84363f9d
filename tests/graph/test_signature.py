"""What a network says of itself: its input, i-vector and outputs, and its Kaldi metadata."""

from dataclasses import replace

import numpy as np
import pytest

import nnkit
from nnkit.graph import KaldiMetadata, Signature


def with_outputs(*names):
    """Each output reads the frames. Only `adapted` reads the i-vector, and `loss` the labels."""
    g = nnkit.Builder()
    vector, frames = g.input("speaker", 2, per_sequence=True), g.input("mfcc", 2)
    g.input("unused", 2)
    g["adapted"] = frames + vector
    g["twice_adapted"] = g["adapted"] + g.input("room", 2, per_sequence=True)
    g["loss"] = g.squared_error(g.label("labels", 2), frames)
    for name in names:
        g.scale(frames, 2, name=name, tags="output")
    return g.build()


@pytest.mark.parametrize(
    ("outputs", "expected"),
    [(["output-xent", "output"], "output"), (["second", "first"], "second")],
)
def test_the_default_is_the_output_named_so_or_else_the_first(outputs, expected):
    assert with_outputs(*outputs).signature() == Signature("mfcc", None, (expected,))


def test_only_an_output_that_needs_the_ivector_has_it():
    network = with_outputs("y")
    assert network.signature("adapted") == Signature("mfcc", "speaker", ("adapted",))
    signature = network.signature(["Y", "adapted", "y"])
    assert (signature, signature.output) == (Signature("mfcc", "speaker", ("y", "adapted")), "y")


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        (None, "has no output"),
        ("loss", r"'loss' needs the inputs \['mfcc', 'labels'\]"),
        ("speaker", r"needs the inputs \['speaker'\], expected one of frames"),
        ("twice_adapted", "at most one i-vector"),
        ("adaptd", "did you mean 'adapted'"),
    ],
)
def test_outputs_without_a_signature_are_refused(outputs, message):
    with pytest.raises(ValueError, match=message):
        with_outputs().signature(outputs)


def test_a_network_that_is_not_kaldis_has_the_defaults():
    assert with_outputs().kaldi == KaldiMetadata(None, {}, (), None, None)


def test_kaldis_metadata_comes_back_as_it_was_stored():
    entry = {"format": "nnet3", "later": 1, "components": {}, "quadratic": ["y"], "priors": []}
    metadata = {"tokens": ["a"], "kaldi": entry}
    network = with_outputs("y").with_metadata(**metadata)
    assert network.kaldi == KaldiMetadata("nnet3", {}, ["y"], None, [])
    assert network.kaldi.into(network.metadata) == metadata
    assert [*network.kaldi.into(metadata)["kaldi"]] == [*entry]


def test_a_field_is_set_and_unset_without_touching_the_original():
    metadata = {"kaldi": {"priors": [1.0]}}
    kaldi = KaldiMetadata.of(metadata)
    assert replace(kaldi, priors=None).into(metadata) == {"kaldi": {}}
    network = with_outputs().with_metadata(**replace(kaldi, priors=np.ones(2)).into(metadata))
    network.kaldi.priors.clear()
    assert network.metadata == {"kaldi": {"priors": [1.0, 1.0]}}
    assert metadata == {"kaldi": {"priors": [1.0]}}
