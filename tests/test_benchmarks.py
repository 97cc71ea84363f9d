"""The table's arithmetic and its command. Nothing here depends on how long anything takes."""

import json
import os
import re
import subprocess
import sys

import jax
import pytest
from flax import nnx

import nnkit
from benchmarks import kaldi_models, report
from benchmarks.cases import Case, Target
from benchmarks.catalogue import cases_for
from tests.conftest import ROOT
from tests.helpers import text_of

ROW = {"interface": "function", "seconds": 0.01, "roofline": 0.008, "compiling": 1.0, "note": ""}
ROW |= {"peers": {"slow": 0.09, "fast": 0.02}, "references": {"import": 0.004}, "peak": 3 << 20}


def table(*arguments):
    command = [sys.executable, "-m", "benchmarks", "--seed=1", "--scale=0.01", "--rounds=1"]
    output = subprocess.check_output([*command, *arguments], cwd=ROOT, text=True)
    return rows_of(output)


def rows_of(text):
    head, _, *rows = (line[2:-2].split(" | ") for line in text.splitlines() if line[:1] == "|")
    return [dict(zip(head, row, strict=True)) for row in rows]


@pytest.mark.parametrize(
    ("target", "roofline_share", "verdict"),
    [
        (Target(2), 0, "2x met"),
        (Target(2.5), 0.7, "2.5x **missed**, 70% met"),
        (Target(1 / 3, "import"), 0.9, "0.33x import met, 90% **missed**"),
        (Target(1, "absent"), 0, ""),
    ],
)
def test_a_row(target, roofline_share, verdict):
    cells = report.cells_of(Case("work", "input", None, target, roofline_share), ROW)
    others = "slow 9.00, import 0.40"
    assert cells[3:] == ["10.0", "fast 20.0", "2.00", others, verdict, "80%", "1.0", "3"]


def test_a_headline_has_the_best_and_the_worst_of_its_rows():
    case = Case("Streaming steps", "input", None)
    results = [
        ROW | {"interface": "module", "seconds": 0.004, "compiling": 9.0},
        ROW | {"interface": "Network", "seconds": 0.04, "compiling": 12.0},
        ROW | {"seconds": 0.001},
        ROW | {"seconds": 5.0, "peers": {}},
        {"problem": "out of time"},
    ]
    (row,) = rows_of(report.headline_table(report.cells_of(case, each) for each in results))
    assert [*row.values()][1:] == ["**20.0x** fast (function)", "**0.50x** fast (Network)", "12.0"]


def test_every_headline_has_cases():
    names = [f"{case.work}: {case.input}" for case in cases_for(1, 1)]
    for title, pattern in report.HEADLINES.items():
        assert any(re.match(pattern, name) for name in names), title


def test_the_manuals_headlines_are_those_of_its_full_table(tmp_path):
    full, short = text_of("docs/benchmarks-full.md"), text_of("docs/benchmarks.md")
    (tmp_path / "benchmarks.md").write_text(report.HEADLINE_BLOCK.sub("stale", short), "utf-8")
    rows = [[*row.values()] for row in rows_of(full.partition("## Results")[2])]
    report.write_pages(tmp_path, re.search("^Measured with .*", full, re.M)[0], rows)
    assert (tmp_path / "benchmarks-full.md").read_text("utf-8") == full
    assert (tmp_path / "benchmarks.md").read_text("utf-8") == short


def test_the_seed_decides_the_inputs():
    first, again, other = ([case.input for case in cases_for(seed, 1)] for seed in (1, 1, 2))
    assert first == again
    assert sum(a != b for a, b in zip(first, other, strict=True)) > 0.8 * len(first)


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.slow
def test_the_command(tmp_path, workers):
    rows = table("plain ark", f"--workers={workers}", f"--out={tmp_path}")
    page = (tmp_path / "benchmarks-full.md").read_text("utf-8")
    assert rows_of(page.partition("## Results")[2]) == rows
    assert f"nnkit {nnkit.__version__}" in page
    assert [row["Interface"] for row in rows] == ["`read_table`", "`open_table`"]
    assert all(float(row["nnkit, ms"]) > 0 for row in rows)


def test_a_worker_limits_lapack_for_natural_gradient_and_hides_no_compiling():
    code = """
import gc, json, pathlib, sys, jax, scipy.linalg, threadpoolctl
from benchmarks import worker
threadpoolctl.threadpool_limits(2, "blas")
before, sys.argv[1:] = gc.get_threshold(), ["1", "0.01", "1", "0", "--together=1"]
worker.main()
found = threadpoolctl.threadpool_info()
threads = {pathlib.Path(each["filepath"]).parent.name: each["num_threads"] for each in found}
print(json.dumps([threads, jax.config.jax_compilation_cache_dir, gc.get_threshold() == before]))
"""
    environment = {n: v for n, v in os.environ.items() if not n.startswith(("OPENBLAS", "JAX_"))}
    command = [sys.executable, "-c", code]
    output = subprocess.check_output(command, cwd=ROOT, env=environment, input=b"")
    threads, cache, same_collection = json.loads(output.splitlines()[-1])
    assert (cache, same_collection) == (None, True)
    if "scipy.libs" not in threads:
        pytest.skip("SciPy is not a Linux wheel, with an OpenBLAS of its own")
    assert threads["scipy.libs"] == 1


def test_it_stops_when_its_time_is_up_and_leaves_the_manual_alone():
    before = text_of("docs/benchmarks-full.md")
    (row,) = table("^GMM", "--minutes=0.001")
    assert row["Interface"] == "not run: out of time"
    assert text_of("docs/benchmarks-full.md") == before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "file"),
    [("BLSTM", "blstm.proto"), ("TDNN-LSTM", "tdnn_lstm.config"), ("TDNN-F", "tdnnf.config")],
)
@pytest.mark.optimised
def test_the_models_are_the_size_of_kaldis_recipes(shared, kaldi, tmp_path, name, file):
    def facts(path):
        network = nnkit.load(path)
        sizes = sorted(leaf.shape for leaf in jax.tree.leaves(nnx.state(network, nnx.Param)))
        # A recipe's label delay moves context from left to right, which changes no work.
        return sizes, sum(network.context()), len(network.loops())

    program = "nnet-initialize" if name == "BLSTM" else "nnet3-init"
    kaldi(program, shared / "kaldi/full_size" / file, tmp_path / "theirs")
    assert facts(kaldi_models.model_file(name, 0)) == facts(tmp_path / "theirs")
