"""No command loses a file: not an input, not its permissions, and not to a signal."""

import os
import shutil
import signal
import stat
import struct
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import nnkit
from nnkit import InputError
from nnkit._core import files
from nnkit.formats import save_recogniser
from tests.decoding import models
from tests.helpers import run
from tests.tables.samples import assert_holds, write
from tests.training.helpers import feedforward_network
from tests.training.runs import make_task

NNET3 = """<Nnet3>
input-node name=input dim=2
input-node name=ivector dim=2
output-node name=output input=Sum(input, ReplaceIndex(ivector, t, 0))

<NumComponents> 0
</Nnet3>
"""
NNET1 = "<Nnet>\n<Rescale> 2 2\n<LearnRateCoef> 0 [ 2 2 ]\n<!EndOfComponent>\n</Nnet>\n"
FRAMES = {"a": np.float32([[1, 2]]), "b": np.float32([[3, 4]])}
DOUBLED = {key: 2 * each for key, each in FRAMES.items()}


@pytest.fixture(autouse=True)
def _inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in {
        "m.raw": NNET3,
        "m.nnet": NNET1,
        "transform": NNET1,
        "counts": "[ 1 2 ]\n",
        "flags": "--apply-exp=true\n",
        "utt2spk": "a a\nb b\n",
        "scatter.scp": "a new.mat\nb f.ark\n",
    }.items():
        Path(name).write_text(text)
    write("ark,scp:f.ark,f.scp", FRAMES)
    write("ark,scp:iv.ark,iv.scp", {key: each[0] for key, each in FRAMES.items()}, "vector")
    Path("unused.ark").write_bytes(b"")
    with Path("iv.scp").open("a") as script:
        script.write("z unused.ark:0\n")
    Path("soft").symlink_to("f.ark")
    Path("hard").hardlink_to("f.ark")
    Path("picture.dot").symlink_to("m.nnet")


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def assert_refused(capsys, *arguments):
    before = contents()
    assert run(*arguments) == 1
    report = capsys.readouterr().err
    assert "writing it would destroy" in report.splitlines()[-1]
    assert "left out" not in report
    assert contents() == before


@pytest.mark.parametrize(
    "line",
    [
        "compute m.nnet ark:f.ark ark:f.ark",
        "compute m.nnet ark:f.ark ark:m.nnet",
        "compute m.nnet ark:f.ark ark:soft",
        "compute m.nnet ark:soft ark,t:hard",
        "compute m.nnet scp:f.scp ark:f.ark",
        "compute m.nnet scp,p:f.scp ark:f.ark",
        "compute m.nnet scp:f.scp ark,scp:new.ark,f.scp",
        "compute m.nnet scp:f.scp ark,scp:f.ark,new.scp",
        "compute m.nnet scp:f.scp scp:scatter.scp",
        "compute m.nnet ark:f.ark ark:transform --feature-transform=transform",
        "compute m.nnet ark:f.ark ark:counts --class-frame-counts=counts",
        "compute m.nnet ark:f.ark ark:flags --config=flags",
        "compute m.raw ark:f.ark ark:iv.ark --ivectors=ark:iv.ark",
        "compute m.raw ark:f.ark ark:unused.ark --ivectors=scp:iv.scp",
        "compute m.raw ark:f.ark ark:utt2spk --ivectors=ark:iv.ark --utt2spk=ark:utt2spk",
        "convert m.nnet m.nnet --to nnkit",
        "convert m.nnet:0 m.nnet --to kaldi",
        "convert m.nnet transform --to kaldi --feature-transform transform",
        "plot m.nnet picture.dot",
    ],
)
def test_no_command_replaces_an_input(capsys, line):
    assert_refused(capsys, *line.split())


@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("ark:cat f.ark |", "ark:hard"),
        ("ark:true scp:f.scp; cat f.a?k |", "ark:f.ark"),
        ("scp:cat f.scp |", "ark:f.ark"),
        ("ark:f.ark", "ark:| cat >f.ark"),
        ("ark:f.ark", "ark:| cat >>hard"),
        ("scp:f.scp", "ark:| copy-feats ark:- ark,scp:new.ark,f.scp 2>log"),
        ("scp:f.scp", "ark:| copy-feats ark:- ark,t:f.ark | cat"),
    ],
)
def test_nor_one_that_a_shell_command_names(capsys, source, target):
    assert_refused(capsys, "compute", "m.nnet", source, target, "--allow-commands")


def test_an_output_s_command_may_read_an_input():
    target = "ark:| true ark:- ark:f.ark ark:other; cat >new.ark"
    assert run("compute", "m.nnet", "ark:f.ark", target, "--allow-commands") == 0
    assert_holds("ark:new.ark", DOUBLED)


def test_nor_standard_input(capsys, monkeypatch):
    with Path("f.ark").open() as stream:
        monkeypatch.setattr(sys, "stdin", stream)
        assert_refused(capsys, "compute", "m.nnet", "ark:-", "ark:f.ark")


def test_nor_a_model_in_nnkits_format_or_a_recording(capsys):
    nnkit.save(nnkit.load("m.nnet"), "native")
    assert_refused(capsys, "convert", "native", "native", "--to", "kaldi")
    assert_refused(capsys, "compute", "native", "ark:f.ark", "ark:native")
    save_recogniser(models.recogniser("transducer"), Path("recogniser"))
    Path("empty.wav").touch()
    assert_refused(capsys, "decode", "recogniser", "empty.wav", "--nbest", "empty.wav")


def test_training_refuses_before_its_first_step(capsys, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "task").mkdir()
    config = shutil.copy(make_task(tmp_path / "task", feedforward_network()), "out/curves.png")
    assert run("train", config, "--out", "out") == 1
    assert "curves.png: is also an input" in capsys.readouterr().err
    assert Path(config).read_text() == Path("task/c.yaml").read_text()
    assert not Path("out/metrics.jsonl").exists()


def test_other_files_are_replaced_and_a_library_may_rewrite_what_it_read():
    for _ in range(2):
        assert run("compute", "m.nnet", "scp:f.scp", "ark,scp:o.ark,o.scp") == 0
    assert_holds("scp:o.scp", DOUBLED)
    write("ark:f.ark", {key: 2 * each for key, each in nnkit.tables.read_table("ark:f.ark")})
    assert_holds("ark:f.ark", DOUBLED)


def test_a_refusal_that_is_caught_still_replaces_nothing():
    def skipping():
        with files.open_atomically(Path("counts")), suppress(InputError):
            files.read_text(Path("counts"))

    before = contents()
    with files.protecting_inputs(), pytest.raises(InputError, match="counts: is also an input"):
        skipping()
    assert contents() == before


def test_a_file_that_takes_a_removed_inputs_place_on_disk_is_no_input():
    with files.protecting_inputs():
        files.read_text(Path("counts"))
        Path("counts").unlink()
        for content in b"1", b"2":
            files.write_atomically(Path("new"), content)
    assert Path("new").read_bytes() == b"2"


def mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


@pytest.mark.parametrize("name", ["f.ark", "soft"])
@pytest.mark.parametrize("permissions", [0o600, 0o640, 0o666, 0o755])
def test_a_replaced_file_keeps_its_permissions(name, permissions):
    Path("f.ark").chmod(permissions)
    with files.open_atomically(Path(name)) as file:
        assert [mode(each) for each in Path().glob(".*.partial")] == [permissions]
        file.write(b"new")
    assert (mode("f.ark"), Path("f.ark").read_bytes()) == (permissions, b"new")
    assert Path("soft").is_symlink()


def test_a_temporary_starts_private_and_a_new_file_follows_the_umask(monkeypatch):
    monkeypatch.setattr(os, "fchmod", lambda *_: None)
    before = os.umask(0o002)
    try:
        for name in "counts", "new":
            files.write_atomically(Path(name), b"")
    finally:
        os.umask(before)
    assert (mode("counts"), mode("new")) == (0o600, 0o664)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_the_owner_and_group_stay_or_else_the_new_group_gains_nothing(monkeypatch):
    def refuse(*_):
        raise PermissionError

    os.chown("counts", 1234, 5678)
    Path("counts").chmod(0o664)
    files.write_atomically(Path("counts"), b"")
    status = Path("counts").stat()
    assert (status.st_uid, status.st_gid, mode("counts")) == (1234, 5678, 0o664)
    monkeypatch.setattr(os, "fchown", refuse)
    files.write_atomically(Path("counts"), b"")
    assert mode("counts") == 0o644


def test_an_access_list_is_kept_and_none_is_gained():
    # The owner may write, user 1234 may read, and the group and others may do nothing.
    entries = (1, 6, -1), (2, 4, 1234), (4, 0, -1), (16, 4, -1), (32, 0, -1)
    rules = struct.pack("<i", 2) + b"".join(struct.pack("<hhi", *each) for each in entries)
    name = "system.posix_acl_access"
    try:
        os.setxattr("counts", name, rules)
        os.setxattr(".", "system.posix_acl_default", rules)
    except (OSError, AttributeError):
        pytest.skip("this file system has no access lists")
    for each in "counts", "flags":
        files.write_atomically(Path(each), b"")
    assert os.getxattr("counts", name) == rules
    assert name not in os.listxattr("flags")


def test_a_read_only_file_is_not_replaced(monkeypatch):
    Path("counts").chmod(0o444)
    if os.geteuid() == 0:
        monkeypatch.setattr(os, "access", lambda path, _: mode(path) & 0o200)
    with pytest.raises(InputError, match="counts: is read-only"):
        files.write_atomically(Path("counts"), b"")
    assert Path("counts").read_text() == "[ 1 2 ]\n"


def test_endless_text_is_refused_and_a_longer_file_is_not():
    with pytest.raises(InputError, match="/dev/zero: gives more than 268,435,456 bytes"):
        files.read_text(Path("/dev/zero"))
    os.truncate("counts", 268_435_457)
    assert len(files.read_text(Path("counts"))) == 268_435_457


def start(*arguments, first=""):
    code = f"import signal as s, nnkit.cli as c; s.signal(s.SIGHUP, s.SIG_DFL)\n{first}\nc.main()"
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True)


def wait_for(pattern, process):
    while not any(Path().glob(pattern)):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.005)


# A command that is cheap to start, and that writes until it is stopped.
WRITER = """
import pathlib, sys, time
from nnkit._core import files
@c.app.app.command()
def wait():
    with files.open_atomically(pathlib.Path("counts")):
        while True:
            try:
                pathlib.Path("ready").touch()
                time.sleep(600)
            except {swallowed}:
                pass
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_leaves_the_old_file_and_no_other(number):
    before = contents()
    with start("wait", first=WRITER.format(swallowed="()")) as process:
        wait_for("ready", process)
        process.send_signal(number)
        assert process.communicate()[1] == f"nnkit: error: Stopped by {number.name}.\n"
    assert process.returncode == 128 + number
    assert contents() == before | {Path("ready"): b""}


@pytest.mark.slow
def test_a_command_that_does_not_unwind_is_ended_and_nohup_is_respected():
    first = "s.signal(s.SIGHUP, s.SIG_IGN)"
    with start("wait", first=first + WRITER.format(swallowed="BaseException")) as process:
        wait_for("ready", process)
        process.send_signal(signal.SIGHUP)
        process.send_signal(signal.SIGTERM)
    assert process.returncode == 143
    assert not any(Path().glob(".*.partial"))


def test_sigterm_leaves_no_temporary_folder():
    before = set(Path().iterdir())
    with start("synthesise", "corpus") as process:
        wait_for("*/corpus/wav/*", process)
        process.terminate()
    assert process.returncode == 143
    assert set(Path().iterdir()) == before


def test_the_handlers_last_only_as_long_as_the_command():
    before = signal.getsignal(signal.SIGTERM)
    assert run("--version") == 0
    assert signal.getsignal(signal.SIGTERM) == before
