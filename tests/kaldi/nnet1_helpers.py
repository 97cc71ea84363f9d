"""Writing nnet1 files, running them in nnkit and in Kaldi, and listing what they hold."""

import tempfile
from pathlib import Path

import numpy as np

import nnkit
from nnkit.formats import nnet1
from nnkit.formats.nnet1.reading import read_records
from nnkit.tables import open_input, open_output, read_table
from tests.helpers import kaldi_text, noise, pad


def read(path):
    with open_input(path) as reader:
        return nnet1.read_nnet1(reader)


def records(path):
    with open_input(path) as reader:
        return read_records(reader)


def write(network, path, binary=True):
    with open_output(path, binary=binary) as writer:
        nnet1.write_nnet1(network, writer)
    return path


def exported(network):
    """The components of the file that it is written as."""
    with tempfile.TemporaryDirectory() as folder:
        return records(write(network, Path(folder, "model")))


def written(path, text):
    path.write_text(text)
    return path


def matrices(path):
    return [matrix for _, matrix in read_table(f"ark:{path}")]


def run(network, utterances):
    x, lengths = pad(utterances)
    y = network(x, lengths).outputs["output"]
    return [row[:length] for row, length in zip(np.asarray(y), lengths, strict=True)]


def run_kaldi(kaldi, model, utterances, *options):
    features, result = model.with_name("in.ark"), model.with_name("out.ark")
    features.write_text("".join(f"u{n} {kaldi_text(x)}" for n, x in enumerate(utterances)))
    kaldi("nnet-forward", *options, model, f"ark:{features}", f"ark:{result}")
    return matrices(result)


def utterances(features):
    return [noise(0, 7, features), noise(1, 2, features)]


def reloaded(network, folder):
    nnkit.save(network, folder / "model.safetensors")
    return nnkit.load(folder / "model.safetensors")


def nested(chain):
    for record in chain:
        yield record
        for branch in record.branches:
            yield from nested(branch)


def layout(chain):
    """All but the weights' values."""
    return [(r.kind, r.in_features, r.out_features, r.integers, r.settings) for r in nested(chain)]


def weights(chain):
    return [each for record in nested(chain) for each in record.weights.values()]
