"""Trains and decodes with an installed wheel, away from the source tree."""

import re
import subprocess
import sys
from importlib.resources import files
from pathlib import Path

import numpy as np

from nnkit import load


def nnkit(arguments: str) -> str:
    command = [Path(sys.executable).with_name("nnkit"), *arguments.split()]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    return result.stderr


assert files("nnkit").joinpath("py.typed").is_file()
nnkit("synthesise corpus")
nnkit("train demo.yaml --data corpus/train --out model")
report = nnkit("decode model/model.safetensors --data corpus/test")
print(f"wheel on Python {sys.version.split()[0]}: {report.strip()}")
assert float(re.findall(r"WER ([\d.]+)%", report)[0]) < 5

# The recogniser again, as a network that has been through Kaldi's format.
nnkit("convert model/model.safetensors model.raw --to kaldi")
networks = load("model/model.safetensors"), load("model.raw")
frames = np.random.default_rng(0).normal(size=(1, 9, networks[0].width("input")))
own, back = (network(frames, subsampling=1).outputs["output"] for network in networks)
assert abs(own - back).max() < 1e-3
