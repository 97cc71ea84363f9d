"""What an nnet3 file says comes back out, and arithmetic and SVD on it are Kaldi's."""

import re

import numpy as np
import pytest
from flax import nnx

import nnkit
from nnkit import InputError, algebra, formats, layers
from tests.helpers import assert_close, noise, run
from tests.kaldi.helpers import assert_kaldi_agrees, chain, features

AFFINE = "Affine input-dim=4 output-dim=4"
INNER = "type=AffineComponent input-dim=4 output-dim=4 learning-rate=0.25"
SETTINGS = re.compile(r"<(?:LearningRate\w*|TestMode)> (?:0\.\d{1,3}|\w*)")


def initialised(kaldi, folder, *components):
    (folder / "config").write_text(chain(4, *components))
    kaldi("nnet3-init", "--binary=false", folder / "config", folder / "theirs")
    return folder / "theirs"


@pytest.mark.optimised
def test_rates_and_test_modes_are_written_as_kaldi_writes_them(kaldi, tmp_path):
    theirs = initialised(
        kaldi,
        tmp_path,
        f"{AFFINE} learning-rate=0",
        f"{AFFINE} learning-rate=0.5 learning-rate-factor=0",
        f"{AFFINE} learning-rate-factor=4",
        f"Composite num-components=1 component1='{INNER}'",
        "BatchNorm dim=4 test-mode=true",
        "Dropout dim=4 dropout-proportion=0.5 test-mode=true",
        "GeneralDropout dim=4 test-mode=true",
    )
    nnkit.save(nnkit.load(theirs), tmp_path / "saved")
    for network in nnkit.load(tmp_path / "saved"), formats.read_definition(tmp_path / "config"):
        formats.save_kaldi(network, tmp_path / "ours", binary=False)
        found, expected = (
            SETTINGS.findall(path.read_text()) for path in (tmp_path / "ours", theirs)
        )
        assert found == expected
    frozen = nnkit.load(theirs).set_learning_rate_multiplier(0, below="c2")
    formats.save_kaldi(frozen, tmp_path / "ours", binary=False)
    assert re.search(r"c2 .*<LearningRate> 0 ", (tmp_path / "ours").read_text())


@pytest.mark.optimised
def test_a_gradients_file_keeps_its_natural_gradient_flags(shared, kaldi, tmp_path):
    theirs = shared / "kaldi/chain/model/before_frozen.raw"
    kaldi("nnet3-copy", "--binary=false", theirs, tmp_path / "theirs")
    formats.save_kaldi(nnkit.load(theirs), tmp_path / "ours", binary=False)
    found, expected = (
        re.findall(r"<(?:UseNaturalGradient|IsGradient)> \w", (tmp_path / name).read_text())
        for name in ("ours", "theirs")
    )
    assert found == expected
    assert "<UseNaturalGradient> T" in found


@pytest.mark.optimised
def test_a_component_in_test_mode_stays_so_in_training(kaldi, tmp_path):
    parts = "BatchNorm dim=4 test-mode=true", "Dropout dim=4 dropout-proportion=0.5 test-mode=true"
    network, x = nnkit.load(initialised(kaldi, tmp_path, *parts)), 3 + noise(0, 2, 9, 4)
    before, expected = network.layer("c0").statistics, network(x).outputs
    network.train()
    assert_close(network(x).outputs, expected, 0)
    assert_close(algebra.zero_stats(network).layer("c0").statistics, before, 0)


def normaliser(frames):
    g = nnkit.Builder(rngs=nnx.Rngs(len(frames)))
    h = g.layer(layers.BatchNorm, g.input("input", 4), time_constant=np.inf, name="norm")
    g.layer(layers.Affine, h, out_features=4, name="output", tags="output")
    network = g.build()
    network(frames[None])
    network.eval()
    return network


@pytest.mark.optimised
def test_averaging_pools_batch_statistics_as_nnet3_average_does(kaldi, tmp_path):
    frames = noise(0, 30, 4), 5 + 3 * noise(1, 70, 4)
    first, second = map(normaliser, frames)
    for name, network in ("first", first), ("second", second):
        formats.save_kaldi(network, tmp_path / name)
    paths = [tmp_path / name for name in ("first", "second", "mean")]
    kaldi("nnet3-average", "--weights=0.25:0.75", *paths)
    mean = algebra.add(algebra.scale(first, 0.25), second, 0.75)
    assert_close(mean.layer("norm").statistics, nnkit.load(paths[2]).layer("norm").statistics)
    assert_kaldi_agrees(kaldi, tmp_path, mean, paths[2], features(4, 5))


def test_batch_statistics_add_subtract_and_clear():
    frames = noise(0, 30, 4), 5 + 3 * noise(1, 70, 4)
    first, second = map(normaliser, frames)
    both, joined = algebra.add(first, second), np.concatenate(frames)
    assert_close(both.layer("norm").statistics, (100, joined.mean(0), joined.var(0)))
    again = algebra.add(algebra.scale(second, -1), both).layer("norm").statistics
    assert_close(again, first.layer("norm").statistics, 1e-3)
    for cleared in algebra.zero_stats(both), algebra.scale(both, 0):
        assert_close(cleared.layer("norm").statistics, (0, np.zeros(4), np.ones(4)), 0)


@pytest.mark.parametrize("bias", ["true", "false"])
@pytest.mark.optimised
def test_a_tdnn_is_factorised(kaldi, tmp_path, bias):
    tdnn = f"Tdnn input-dim=4 output-dim=9 time-offsets=-2,0,1 use-bias={bias} learning-rate=0"
    block = "BlockAffine input-dim=9 output-dim=9 num-blocks=3"
    network = nnkit.load(initialised(kaldi, tmp_path, tdnn, block))
    small, report = network.factorise(rank=3)
    assert [each[:4] for each in report] == [("c0", (9, 12), 3, 45), ("c1", (9, 3), None, 0)]
    assert algebra.count(network) - algebra.count(small) == 45
    left, values, right = np.linalg.svd(network.layer("c0").kernel[...], full_matrices=False)
    network.layer("c0").kernel[...] = (left * values)[:, :3] @ right[:3]
    formats.save_kaldi(small, tmp_path / "small", binary=False)
    assert (tmp_path / "small").read_text().count("<LearningRate> 0 ") == 2
    for same in network, small:
        assert_kaldi_agrees(kaldi, tmp_path, same, tmp_path / "small", features(4, 2, 8))


@pytest.mark.optimised
def test_what_is_not_a_network_is_named(shared, tmp_path, capsys):
    assert run("info", shared / "kaldi/fsdd_hybrid/gmm/final.mdl") == 1
    assert "holds a GMM" in capsys.readouterr().err
    for name in "trans.mdl", "trans.txt":
        with pytest.raises(InputError, match="holds only a transition model"):
            nnkit.load(shared / "kaldi/chain" / name)


def test_an_unknown_token_is_named_with_its_component(tmp_path):
    text = "<Nnet3>\n\n<NumComponents> 1\n<ComponentName> tdnn7 <TdnnComponent> <Odd> 1"
    (tmp_path / "model").write_text(text)
    with pytest.raises(InputError, match=r"<Odd>.*, in component 'tdnn7'\.$"):
        nnkit.load(tmp_path / "model")
