import json
import os
import resource
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest

import nnkit
from nnkit import InputError, training
from nnkit.training.checkpoints import Checkpoints
from nnkit.training.signals import HeldSignals
from tests.helpers import assert_close, noise, run
from tests.training.helpers import weights, write_data
from tests.training.runs import (
    Crash,
    assert_same_runs,
    damaged_run,
    finish,
    fit,
    flip,
    launch,
    make_task,
    metrics,
    stored_task,
    tensors,
)

STORED = Path(__file__).parent / "stored/run_version_1"


@pytest.mark.slow
def test_a_run_that_crashes_ends_as_an_unbroken_one(tmp_path):
    """The first crash is inside an accumulation and a stream, and the second in a later epoch."""
    settings = {"chunk_frames": 4, "accumulate": 2, "average": 2, "revert": 0.5, "max_change": 50}
    config = make_task(tmp_path, checkpoint_minutes=0, learning_rate=[0.01, 5, 0.01], **settings)
    fit(config, tmp_path / "whole")
    assert [line.get("reverted") for line in metrics(tmp_path / "whole", "epoch")][:2] == [
        None,
        True,
    ]
    out, crashes = tmp_path / "é run", [Crash(4), Crash(15), Crash(-1)]
    for crash in crashes[:2]:
        with pytest.raises(ZeroDivisionError):
            fit(config, out, crash)
    fit(config, out, crashes[2])
    assert [crash.resumed for crash in crashes] == [0, 3, 17]
    assert_same_runs(out, tmp_path / "whole")


@pytest.mark.slow
def test_the_command_survives_signals_and_a_full_disk(tmp_path):
    assert run("synthesise", tmp_path / "corpus") == 0
    settings = ["training.epochs=8", "training.batch_size=8", "training.log_steps=1"]
    settings += ["model.hidden_features=8", "model.projection=4", "model.dropout=0.1"]
    settings += ["model.layers=2", "augment.masks=1", "features.frame_shift_ms=25"]
    arguments = ["demo", *(f"--set={each}" for each in settings)]
    arguments += [f"--{role}={tmp_path}/corpus/dev" for role in ("data", "valid")]
    cache = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "compiled")}
    finish(launch(*arguments, "--out", tmp_path / "whole", **cache))
    out, rng = tmp_path / "out", np.random.default_rng(0)

    def started(step, minutes=0):
        every = f"--set=training.checkpoint_minutes={minutes}"
        process, log = launch(*arguments, every, "--out", out, **cache), out / "metrics.jsonl"
        while not (log.exists() and f'"step": {step},' in log.read_text()):
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.005)
        return process

    def checkpoint():
        return max(int(p.name) for p in out.glob("*/checkpoints/*") if p.name.isdigit())

    process = started(1, minutes=60)
    process.send_signal(signal.SIGTERM)
    assert "stopped by SIGTERM, with a checkpoint" in finish(process, 143)
    process = started(checkpoint() + 2)
    process.send_signal(signal.SIGINT)
    assert "resuming after step" in finish(process, 130)
    for _ in range(2):
        process = started(checkpoint() + 3)
        time.sleep(rng.uniform(0, 0.2))
        process.kill()
        finish(process, -signal.SIGKILL)
    process = started(checkpoint() + 3)
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (1000, 1000))
    assert "cannot be written" in finish(process, 1)
    assert "resuming after step" in finish(launch(*arguments, "--out", out, **cache))
    assert_same_runs(out, tmp_path / "whole")
    assert "is already trained" in finish(launch(*arguments, "--out", out))


def test_a_version_1_checkpoint_resumes_to_the_weights_that_it_always_gave(tmp_path):
    out, crash = shutil.copytree(STORED / "run", tmp_path / "out"), Crash(-1)
    fit(stored_task(tmp_path), out, crash)
    assert crash.resumed == 4
    found, expected = tensors(out / "model.safetensors"), tensors(STORED / "final.safetensors")
    # The stored batch statistics are running averages, and not those of the data.
    config = training.read_config(tmp_path / "c.yaml")
    frames = np.concatenate([*training.hybrid.prepare(config, tmp_path)[1].features])
    hidden = frames @ expected["hidden/kernel"].T + expected["hidden/bias"][None]
    expected |= {
        "norm/count": len(hidden),
        "norm/mean": hidden.mean(0),
        "norm/variance": hidden.var(0),
    }
    assert_close(found, expected, 1e-4)


@pytest.fixture
def stopped(tmp_path):
    return stored_task(tmp_path), shutil.copytree(STORED / "run", tmp_path / "out")


def test_another_config_other_data_or_a_second_process_is_refused(stopped, capsys):
    config, out = stopped
    before = {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}
    with pytest.raises(InputError, match=r"whose training\.epochs was 3, not 4; remove it"):
        fit(config, out, overrides=["training.epochs=4"])
    assert run("train", "demo", "--out", out) == 1
    assert "whose task was 'hybrid', not 'ctc'" in capsys.readouterr().err
    other = nnkit.algebra.scale(nnkit.load(config.parent / "start.safetensors"), -1)
    nnkit.save(other, config.parent / "other")
    assert run("train", config, "--init", config.parent / "other", "--out", out) == 1
    assert "whose starting model was another" in capsys.readouterr().err
    with training.Run(out, training.read_config(config)):
        assert "another process is training there" in finish(launch(config, "--out", out), 1)
    write_data(config.parent, {n: noise(0, 4, 3) for n in "abcd"}, {n: [0] * 4 for n in "abcd"})
    with pytest.raises(InputError, match="whose training data was another"):
        fit(config, out)
    assert all(path.read_bytes() == content for path, content in before.items())


def test_a_finished_run_gives_its_model_and_is_never_trained_over(stopped):
    config, out = stopped
    first, again = fit(config, out), fit(config, out, Crash(1))
    assert_close(weights(again), weights(first), 0)
    write_data(config.parent, {n: noise(0, 4, 3) for n in "abcd"}, {n: [0] * 4 for n in "abcd"})
    with pytest.raises(InputError, match="whose training data was another"):
        fit(config, out)
    (out / "model.safetensors").unlink()
    with pytest.raises(InputError, match="was finished, but has gone"):
        fit(config, out)


def test_the_command_reads_a_damaged_version_1_checkpoint_quietly(stopped):
    """Orbax's other reads fail later, in the background, and each would print a traceback."""
    config, out = stopped
    for path in out.rglob("manifest.ocdbt"):
        path.write_bytes(b"cut")
    report = finish(launch(config, "--out", out))
    assert "step 4 is damaged; going back to the start." in report
    assert "Event loop is closed" not in report


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_damaged_version_1_checkpoint_gives_way_to_the_start(stopped, caplog):
    config, out = stopped
    for path in out.rglob("manifest.ocdbt"):
        path.write_bytes(b"cut")
    with pytest.raises(ZeroDivisionError):
        fit(config, out, crash := Crash(1))
    assert crash.resumed == 0
    assert "step 4 is damaged; going back to the start." in caplog.text
    assert not (out / "best.safetensors").exists()
    assert not metrics(out)


def test_a_run_whose_last_checkpoint_is_damaged_ends_as_an_unbroken_one(tmp_path):
    config, out = damaged_run(tmp_path)
    (out / "metrics.jsonl").write_text('{"kind": "st')
    fit(config, out, crash := Crash(-1))
    assert crash.resumed == 5
    assert_same_runs(out, tmp_path / "whole")


def cut(path):
    os.truncate(path, path.stat().st_size // 2)


@pytest.fixture
def saved(tmp_path):
    """A run with the checkpoints of steps 1 to 3. Only the last two had a best model."""
    run = training.Run(tmp_path / "out", training.Config())
    checkpoints = Checkpoints(run)
    for step in 1, 2, 3:
        run.log({"kind": "step", "step": step})
        if step > 1:
            run.best.write_text(f"best {step}")
        checkpoints.save(step, {"w": noise(step, 9)}, {"step": step})
    return run


def restored_step(run, checkpoints=None):
    checkpoints = checkpoints or Checkpoints(run)
    arrays, position = checkpoints.restore({"w": noise(0, 9)}, padded="carry")
    assert_close(arrays["w"], noise(step := position["step"], 9), 0)
    assert run.best.read_text() == f"best {step}"
    assert [line["step"] for line in metrics(run.directory)] == [*range(1, step + 1)]
    return step


@pytest.mark.parametrize("damage", [flip, cut, Path.unlink])
def test_damage_to_any_file_of_a_checkpoint_is_found(saved, caplog, damage):
    assert sorted(each.name for each in saved.checkpoints.iterdir()) == ["2", "3"]
    paths = [path for path in (saved.checkpoints / "3").rglob("*") if path.is_file()]
    assert len(paths) > 5
    for path in paths:
        content = path.read_bytes()
        damage(path)
        caplog.clear()
        if content:
            assert restored_step(saved) == 2, path
            message = "the checkpoint of step 3 is damaged; going back to step 2."
            assert caplog.messages == [f"{saved.checkpoints}: {message}"]
        path.write_bytes(content)
    assert restored_step(saved) == 3


def test_the_next_checkpoint_replaces_the_damaged_one_and_not_the_sound(saved):
    flip(saved.checkpoints / "3/digests.json")
    checkpoints = Checkpoints(saved)
    assert restored_step(saved, checkpoints) == 2
    checkpoints.save(4, {"w": noise(4, 9)}, {})
    assert sorted(each.name for each in saved.checkpoints.iterdir()) == ["2", "4"]


def test_with_both_damaged_a_run_starts_again(saved, caplog):
    for step in 2, 3:
        cut(saved.checkpoints / f"{step}/position/metadata")
    assert Checkpoints(saved).restore({}, padded="carry") is None
    assert caplog.messages[0].endswith("the one before it are damaged; going back to the start.")
    assert not saved.best.exists()


@pytest.mark.parametrize(("before", "held"), [(signal.SIG_DFL, signal.SIGHUP), (signal.SIG_IGN, 0)])
def test_a_hangup_waits_for_a_checkpoint_unless_under_nohup(before, held):
    original = signal.signal(signal.SIGHUP, before)
    try:
        with HeldSignals(True) as signals:
            signal.raise_signal(signal.SIGHUP)
        assert signals.received == held
    finally:
        signal.signal(signal.SIGHUP, original)


def test_a_newer_record_is_named(stopped):
    config, out = stopped
    (out / "run.json").write_text(json.dumps({"version": 2}))
    with pytest.raises(InputError, match=r"run\.json: is not of format version 1"):
        fit(config, out)
