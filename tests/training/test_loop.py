"""Schedules, accumulation, precision, averaging, the best model and steps that are not finite."""

import re
import threading

import numpy as np
import optax
import pytest
from flax import nnx

import nnkit
from nnkit import InputError, layers, training
from nnkit.optim import UpdateOptions
from nnkit.training.prefetch import AHEAD, Prefetched
from nnkit.training.tasks.recogniser.config import TrainingConfig
from tests.helpers import assert_close, noise
from tests.training.helpers import change, weights, write_data
from tests.training.runs import fit, make_task, metrics, tensors


def plain_network():
    g = nnkit.Builder(rngs=nnx.Rngs(0))
    options = {"out_features": 6, "update": UpdateOptions(l2=0.1)}
    h = g.layer(layers.Affine, g.input("input", 3), name="hidden", **options)
    g.layer(layers.Affine, h, out_features=4, name="output", tags="output")
    return g.build()


PLAIN = ["augment.masks=0", "training.momentum=0", "training.max_change=0"]


@pytest.mark.parametrize(
    ("schedule", "final", "decay"),
    [
        ("cosine", 0.1, optax.cosine_decay_schedule(2, 16, 0.05)),
        ("linear", 0, optax.linear_schedule(2, 0, 16)),
        ("exponential", 0.5, optax.exponential_decay(2, 16, 0.25)),
        ("inverse_sqrt", 0, lambda step: 2 * (4 / (step + 4)) ** 0.5),
        ("constant", 0, optax.constant_schedule(2)),
    ],
)
def test_schedules_match_optax(schedule, final, decay):
    settings = TrainingConfig(
        learning_rate=2, warmup=0.2, schedule=schedule, final_learning_rate=final
    )
    expected = [0, 0.5, 1, 1.5, *map(decay, range(16))]
    assert_close(settings.rates(20), np.array(expected))


def test_accumulated_batches_make_the_update_of_one_large_batch(tmp_path):
    config = make_task(tmp_path, plain_network())
    large = fit(config, overrides=[*PLAIN, "training.batch_size=12"])
    # Twelve utterances are three batches, so the epoch's end completes the sum.
    accumulated = fit(config, overrides=[*PLAIN, "training.accumulate=5"])
    assert_close(change(plain_network(), accumulated), change(plain_network(), large))


@pytest.mark.slow
def test_bfloat16_trains_nearly_as_float32_does_and_saves_float32(tmp_path):
    config = make_task(tmp_path, epochs=1, chunk_frames=4)
    full, half = (fit(config, overrides=[f"training.dtype={t}"]) for t in ("float32", "bfloat16"))
    start = nnkit.load(tmp_path / "start.safetensors")
    steps = [
        np.concatenate([*map(np.ravel, change(start, each).values())]) for each in (full, half)
    ]
    assert 1e-4 < np.linalg.norm(steps[0] - steps[1]) / np.linalg.norm(steps[0]) < 0.05
    assert {each.dtype for each in weights(half).values()} == {np.dtype("float32")}
    assert half.layer("lstm").options.dtype is None


def test_the_final_model_is_the_mean_of_the_last_epochs(tmp_path):
    config = make_task(tmp_path, plain_network())
    second, third = (weights(fit(config, overrides=[f"training.epochs={n}"])) for n in (2, 3))
    mean = {name: (second[name] + third[name]) / 2 for name in second}
    assert_close(weights(fit(config, overrides=["training.average=2"])), mean)


@pytest.mark.parametrize("revert", ["null", 0.25])
def test_the_best_model_is_kept_and_can_be_gone_back_to(tmp_path, revert):
    config = make_task(tmp_path, plain_network(), learning_rate=[0.01, 3, 4], max_change=50)
    fit(config, tmp_path / "out", overrides=[f"training.revert={revert}"])
    fit(config, tmp_path / "one", overrides=["training.epochs=1", "training.learning_rate=0.01"])
    lines, first = metrics(tmp_path / "out", "epoch"), tensors(tmp_path / "one/model.safetensors")
    assert [line["best"] for line in lines] == [True, False, False]
    assert lines[2]["learning_rate"] == (4 if revert == "null" else 1)
    assert_close(tensors(tmp_path / "out/best.safetensors"), first, 0)
    last = tensors(tmp_path / "out/model.safetensors")
    assert all(np.array_equal(last[name], first[name]) for name in first) == (revert != "null")
    assert [line["step"] for line in metrics(tmp_path / "out", "step")] == [2, 4, 6, 8]


def test_going_back_needs_validation(tmp_path):
    with pytest.raises(InputError, match=r"training\.revert needs validation data"):
        fit(make_task(tmp_path, plain_network(), revert=0.5), overrides=["data.hold_out=0"])


def test_one_bad_batch_is_skipped_and_named_and_many_stop_the_run(tmp_path, caplog):
    config = make_task(tmp_path, plain_network(), epochs=1, batch_size=1, most_skipped=2)
    features = {key: noise(0, 4, 3) for key in "abcde"}
    labels, overrides = dict.fromkeys(features, (0, 1, 2, 3)), [*PLAIN, "data.hold_out=0"]
    write_data(tmp_path, {key: features[key] for key in "abcd"}, labels)
    clean = fit(config, overrides=overrides)
    write_data(tmp_path, features | {"c": np.full((4, 3), 1e30)}, labels)
    assert_close(weights(fit(config, overrides=overrides)), weights(clean), 0)
    assert re.search(r"skipped: the gradient of \S+kernel was .* on the batch of c\.", caplog.text)

    write_data(tmp_path, dict.fromkeys(features, np.full((4, 3), 3e38)), labels)
    with pytest.raises(
        InputError, match=r"2 steps in a row .* the loss was (nan|inf) on the batch"
    ):
        fit(config, tmp_path / "out", overrides=overrides)
    write_data(tmp_path, features, labels)
    fit(config, tmp_path / "out", overrides=[*overrides, "seed=1"])


def test_overrides(tmp_path):
    (tmp_path / "c.yaml").write_text("training: {epochs: 2, batch_size: 7}\naugment:\n")
    overrides = ["training.epochs=010", "augment.masks=2", "model.projection=null", "seed = 3"]
    config = training.read_config(tmp_path / "c.yaml", overrides)
    assert (config.training.epochs, config.training.batch_size) == (10, 7)
    assert (config.augment.masks, config.model.projection, config.seed) == (2, None, 3)
    faults = {
        "training.epoch=1": "with --set: training.epoch is not a setting; did you mean 'epochs'",
        "training.epochs": "expected key=value",
        "training.epochs.x=1": "x would be inside a value",
        "seed=[": "--set seed.*not valid YAML",
    }
    for override, message in faults.items():
        with pytest.raises(InputError, match=message):
            training.read_config(tmp_path / "c.yaml", [override])


def test_batches_are_made_in_the_background_and_only_a_few_ahead():
    made, ready = [], threading.Event()

    def make():
        made.append(threading.current_thread())
        if len(made) == AHEAD:
            ready.set()
        return len(made)

    batches = Prefetched([make] * 50)
    assert next(batches) == 1
    assert ready.wait(60)
    assert len(made) == AHEAD
    assert threading.current_thread() not in made
    assert list(batches) == list(range(2, 51))
