"""Models of Kaldi's recipes, beside the outputs that Kaldi gave for them."""

import shlex

import jax
import numpy as np
import pytest

import nnkit
from nnkit import formats
from tests.helpers import run
from tests.kaldi.helpers import (
    QUICK_RECIPES,
    SLOW_RECIPES,
    assert_tables_close,
    compute,
    every_recipe,
)


@pytest.fixture
def folder(shared, recipe, monkeypatch):
    monkeypatch.chdir(shared / "kaldi/recipes" / recipe)
    return shared / "kaldi/recipes" / recipe


@pytest.mark.optimised
def test_no_recipe_is_left_out(shared):
    folders = (shared / "kaldi/recipes").glob("*/")
    assert {each.name for each in folders if each.is_dir()} == {*QUICK_RECIPES, *SLOW_RECIPES}


@every_recipe
def test_every_stored_output(folder, tmp_path):
    commands = "".join(path.read_text() for path in sorted(folder.glob("*cmd*.txt")))
    matched = set()
    for command in filter(None, commands.splitlines()):
        program, *flags, model, features, expected = shlex.split(command)
        expected, kind = expected.removeprefix("ark:"), "matrix"
        if "set-dropout" in model:
            nnkit.save(nnkit.load("model.raw").set_dropout(0.2), model := tmp_path / "dropout")
        elif "output-xent" in model:
            model, flags = "model.raw", [*flags, "--output-node=output-xent"]
        elif "xvector" in program:
            model, flags, kind = (
                "model.raw",
                [*flags, "--xvector", "--output-node=tdnn6.affine"],
                "vector",
            )
        if expected == "expected.ark":
            flags.remove("--frames-per-chunk=1000")
        compute(*flags, model, features, f"ark:{tmp_path}/out")
        assert_tables_close(tmp_path / "out", expected, kind)
        matched.add(expected)
    assert matched == {path.name for path in folder.glob("expected*.ark")}


@every_recipe
def test_kaldi_runs_it_after_a_round_trip(folder, kaldi, tmp_path):
    kaldi("nnet3-copy", "--binary=false", "model.raw", tmp_path / "text")
    assert run("convert", tmp_path / "text", tmp_path / "own", "--to", "nnkit") == 0
    _, *flags, _, features, _ = shlex.split((folder / "cmd.txt").read_text())
    assert run("convert", tmp_path / "own", tmp_path / "back", "--to", "kaldi") == 0
    kaldi("nnet3-compute", *flags, tmp_path / "back", features, f"ark:{tmp_path}/out")
    # Kaldi's own text has six digits.
    kaldi("nnet3-compute", *flags, tmp_path / "text", features, f"ark:{tmp_path}/expected")
    assert_tables_close(tmp_path / "out", tmp_path / "expected")


@every_recipe
def test_its_config_gives_the_same_structure(folder):
    made, trained = formats.read_definition("final.config"), nnkit.load("model.raw")
    shapes = [{n: p.shape for n, p in net.parameters_of().items()} for net in (made, trained)]
    assert shapes[0] == shapes[1]
    assert made.context() == trained.context()
    updates = [nnkit.update_options(net) for net in (made, trained)]
    assert updates[0].keys() == updates[1].keys()
    for name, update in updates[0].items():
        assert vars(update) == pytest.approx(vars(updates[1][name]))
    if "lda" in made.names:
        assert np.allclose(made.layer("lda").kernel[...], trained.layer("lda").kernel[...])


@pytest.mark.parametrize(
    ("flags", "model", "expected"),
    [
        ("", "nnet3/final.raw", "nnet3_logpost"),
        ("--use-priors=true --apply-exp=false", "nnet3/final.mdl", "nnet3_loglik"),
        (
            "--feature-transform=nnet1/feature_transform.nnet --no-softmax=true "
            "--class-frame-counts=pdf.counts",
            "nnet1/final.nnet",
            "nnet1_loglik",
        ),
    ],
)
@pytest.mark.optimised
def test_the_hybrid_system(shared, tmp_path, monkeypatch, flags, model, expected):
    monkeypatch.chdir(shared / "kaldi/fsdd_hybrid")
    # As a user runs it, with TF32 as a GPU's default.
    with jax.default_matmul_precision(None):
        compute(*flags.split(), model, "scp:test5/feats.scp", f"ark:{tmp_path}/out")
    assert_tables_close(tmp_path / "out", f"test5/{expected}.ark")


@pytest.mark.parametrize("to", ["kaldi", "kaldi-text"])
@pytest.mark.optimised
def test_the_transition_model_and_priors_are_kept(shared, kaldi, tmp_path, to):
    original = shared / "kaldi/fsdd_hybrid/nnet3/final.mdl"
    kaldi("nnet3-am-copy", "--binary=false", original, tmp_path / "text")
    source = original if to == "kaldi-text" else tmp_path / "text"
    assert run("convert", source, tmp_path / "own", "--to", "nnkit") == 0
    assert run("convert", tmp_path / "own", tmp_path / "back", "--to", to) == 0
    kaldi("nnet3-am-copy", "--binary=false", tmp_path / "back", tmp_path / "again")
    before, after = ((tmp_path / name).read_text() for name in ("text", "again"))
    assert before.partition("<NumComponents>")[0] == after.partition("<NumComponents>")[0]
    assert before.partition("</Nnet3>")[2] == after.partition("</Nnet3>")[2]
