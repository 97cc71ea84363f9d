import re
import signal
import socket
import time

import jax
import numpy as np
import pytest
from flax import nnx

import nnkit
from nnkit import InputError, training, transducer
from nnkit.data import Batcher
from nnkit.data.batching import Share
from tests.helpers import assert_close, noise, run
from tests.training.runs import damaged_run, finish, launch, make_task, metrics, tensors


def launch_pair(*arguments):
    """Two processes of two devices each."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    options = "--coordinator", address, "--processes", 2
    return [launch(*arguments, *options, "--process", n, JAX_NUM_CPU_DEVICES="2") for n in range(2)]


def assert_alike(found, expected):
    assert_close(tensors(found / "model.safetensors"), tensors(expected / "model.safetensors"))
    for ours, theirs in zip(metrics(found), metrics(expected), strict=True):
        assert ours.pop("kind") == theirs.pop("kind")
        assert ours == pytest.approx(theirs, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("chunk_frames", [None, 4])
def test_four_devices_and_two_processes_match_one_device(tmp_path, chunk_frames):
    config = make_task(tmp_path, chunk_frames=chunk_frames, revert=0.5, average=2)
    finish(launch(config, "--out", tmp_path / "one"))
    finish(launch(config, "--out", tmp_path / "four", "--devices", 4, JAX_NUM_CPU_DEVICES="4"))
    reports = [*map(finish, launch_pair(config, "--out", tmp_path / "pair"))]
    assert ["epoch 3/3" in report for report in reports] == [True, False]
    names = "".join(tensors(tmp_path / "one/model.safetensors"))
    assert all(part in names for part in ("preconditioner", "repair", "norm/variance"))
    for name in "four", "pair":
        assert_alike(tmp_path / name, tmp_path / "one")


@pytest.mark.slow
def test_processes_stop_together_and_one_device_can_go_on(tmp_path):
    config = make_task(tmp_path, epochs=2, checkpoint_minutes=0, chunk_frames=4, batch_size=3)
    finish(launch(config, "--out", tmp_path / "one"))
    pair = launch_pair(config, "--out", tmp_path / "out")
    while not (tmp_path / "out/metrics.jsonl").exists():
        assert pair[0].poll() is None, pair[0].stderr.read()
        time.sleep(0.01)
    pair[1].send_signal(signal.SIGTERM)
    assert "with a checkpoint" in "".join(finish(process, 143) for process in pair)
    for process in launch_pair(config, "--out", tmp_path / "out", "--set", "seed=1"):
        assert "whose seed was 0, not 1" in finish(process, 1)
    assert "resuming" in finish(launch(config, "--out", tmp_path / "out"))
    assert_alike(tmp_path / "out", tmp_path / "one")


@pytest.mark.slow
def test_processes_go_back_to_the_same_checkpoint(tmp_path):
    config, out = damaged_run(tmp_path)
    reports = [*map(finish, launch_pair(config, "--out", out))]
    assert ["going back to step 5" in report for report in reports] == [True, False]
    assert_alike(out, tmp_path / "whole")


@pytest.mark.slow
@pytest.mark.parametrize("task", ["ctc", "transducer"])
def test_recognisers_train_alike_in_two_processes(tmp_path, task):
    assert run("synthesise", tmp_path / "corpus") == 0
    settings = [
        f"task={task}",
        "training.epochs=1",
        "training.batch_size=14",
        "augment.stretch=0.2",
    ]
    settings += ["model.hidden_features=8", "model.projection=4", "model.layers=2"]
    settings += ["model.dropout=0.1", "features.frame_shift_ms=25", "training.learning_rate=1e-3"]
    if task == "transducer":
        settings += ["predictor.features=4", "joint.features=6", "mbr.beam=2", "max_symbols=1"]
    arguments = ["demo", *(f"--set={each}" for each in settings)]
    arguments += [f"--{role}={tmp_path}/corpus/dev" for role in ("data", "valid")]
    finish(launch(*arguments, "--out", tmp_path / "one"))
    for process in launch_pair(*arguments, "--out", tmp_path / "pair"):
        finish(process)
    assert_alike(tmp_path / "pair", tmp_path / "one")


def test_a_process_reads_only_its_own_rows():
    class Watched(list):
        lengths, read = np.arange(10, 17), []

        def __getitem__(self, index):
            self.read.append(index)
            return super().__getitem__(index)

    features = Watched(noise(n, n, 2) for n in Watched.lengths)
    (whole,) = Batcher(features, batch_size=7).epoch()
    for process in range(2):
        batcher = Batcher(features, batch_size=7, share=Share(process, 2, 4))
        features.read.clear()
        (part,), own = batcher.epoch(), slice(4 * process, min(4 * process + 4, 7))
        assert features.read == [*range(7)][own]
        assert part.lengths.tolist() == [*whole.lengths, 0]
        assert_close(part.features[own], whole.features[own], 0)


@pytest.mark.slow
def test_the_lstm_and_the_fused_loss_stay_on_each_devices_own_rows():
    rngs = nnx.Rngs(0)
    encoder = nnkit.LSTM(3, 4, bidirectional=True, natural_gradient=True, rngs=rngs)
    joint = transducer.Joint(8, 5, rngs=rngs)
    model = nnkit.Transducer(encoder, transducer.LSTMPredictor(5, 8, rngs=rngs), joint)
    graph, state = nnx.split(model)
    batch = noise(0, 4, 9, 3), np.array([9, 2, 5, 7]), np.ones((4, 2), int), np.array([2, 1, 0, 2])

    @jax.jit
    def step(state, batch):
        model = nnx.merge(graph, state, copy=True)
        return nnkit.value_and_grad(lambda model: model.loss(*batch).sum())(model)[:2]

    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("batch",))
    with jax.set_mesh(mesh):
        split = jax.device_put(batch, jax.P("batch"))
        compiled = step.lower(state, split).compile()
        found = compiled(state, split)
    assert_close(found, step(state, batch))
    assert set(re.findall(r" (all-[a-z-]+|collective-permute)\(", compiled.as_text())) == {
        "all-reduce"
    }


def test_a_coordinator_needs_a_port():
    with pytest.raises(InputError, match="expected HOST:PORT"):
        training.Team.distributed("127.0.0.1", 2, 0)


def test_too_many_devices_are_refused():
    with pytest.raises(
        InputError, match=f"99 devices were asked for; JAX has {jax.device_count()}"
    ):
        training.Team(99)
