"""Trains and decodes with an installed nnkit, away from the source tree."""

import re
import subprocess
import sys
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from nnkit import load


def nnkit(arguments: str, status: int = 0) -> str:
    command = [Path(sys.executable).with_name("nnkit"), *arguments.split()]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode != status or "Traceback" in result.stderr:
        sys.exit(f"nnkit {arguments}: exit status {result.returncode}\n{result.stderr}")
    return result.stderr


assert files("nnkit").joinpath("py.typed").is_file()
assert Path(str(files("nnkit"))).resolve().is_relative_to(Path(sys.prefix).resolve())
nnkit("train demo --out model")
report = nnkit("decode model/model.safetensors --data model/corpus/test")
print(f"{sys.argv[1]} on Python {sys.version.split()[0]}: {report.strip()}")
assert float(re.findall(r"WER ([\d.]+)%", report)[0]) < 5

if find_spec("matplotlib"):
    nnkit("plot model curves.svg")
    nnkit("plot model/model.safetensors graph.svg")
    assert all(Path(each).stat().st_size for each in ("curves.svg", "graph.svg"))
else:
    assert "plot extra" in nnkit("plot model curves.svg", status=1)

# The recogniser again, as a network that has been through Kaldi's format.
nnkit("convert model/model.safetensors model.raw --to kaldi")
networks = load("model/model.safetensors"), load("model.raw")
frames = np.random.default_rng(0).normal(size=(1, 9, networks[0].width("input")))
own, back = (network(frames, subsampling=1).outputs["output"] for network in networks)
assert abs(own - back).max() < 1e-3
