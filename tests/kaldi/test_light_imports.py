"""Working with a network, Kaldi's or nnkit's, loads nothing that only recognisers need."""

import subprocess
import sys

from tests.kaldi.helpers import chain

PROGRAM = """
import sys
import nnkit
from nnkit.cli import main

def heavy():
    audio = "soundfile", "av", "soxr", "kaldi_native_fbank"
    speech = "nnkit.recognition", "nnkit.ctc", "nnkit.transducer", "nnkit.decoding"
    return [name for name in (*audio, *speech) if name in sys.modules]

network = nnkit.formats.read_definition("config")
nnkit.formats.save_kaldi(network.with_metadata(cmvn={"means": True}), "final.raw")
nnkit.save(nnkit.load("final.raw"), "own")
nnkit.formats.save_kaldi(nnkit.load("own"), "again.raw")
nnkit.formats.save_kaldi(nnkit.load("final.nnet"), "again.nnet")
for model in "final.raw", "final.nnet", "own":
    for command in ["info", model], ["convert", model, "out", "--to", "kaldi-text"]:
        try:
            main(command)
        except SystemExit as stop:
            assert stop.code == 0, command
assert not heavy(), heavy()

assert "load_recogniser" in dir(nnkit.formats) and not hasattr(nnkit.formats, "load_recognizer")
from nnkit.formats import load_recogniser
assert heavy()
"""


def test_networks_need_no_audio_library_and_no_recogniser(tmp_path):
    (tmp_path / "config").write_text(chain(2, "Tanh dim=2"))
    (tmp_path / "final.nnet").write_text("<Nnet> <Rescale> 2 2 [ 2 3 ] </Nnet>")
    result = subprocess.run(
        [sys.executable, "-c", PROGRAM], cwd=tmp_path, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stderr
    assert "--norm-means=true" in (tmp_path / "cmvn_opts").read_text()
