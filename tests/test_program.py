"""What every command shares: a quick start, and one line for a user's error."""

import os
import re
import signal
import subprocess
import sys

import pytest
import typer
from flax import nnx

import nnkit
from nnkit.cli import main
from nnkit.cli.app import app
from tests.helpers import failure

HEAVY = {"jax", "flax", "optax", "orbax", "numpy", "scipy", "matplotlib", "networkx", "soundfile"}
NNKIT = [sys.executable, "-m", "nnkit"]


def python(code):
    return subprocess.check_output([sys.executable, "-c", code], text=True)


def test_help_loads_no_heavy_library():
    commands = [*typer.main.get_command(app).commands]
    assert {"train", "decode", "compute", "plot"} <= set(commands)
    output = python(f"""
import sys
from nnkit.cli import main
for arguments in [["--version"], ["--help"], *([each, "--help"] for each in {commands})]:
    try:
        main(arguments)
    except SystemExit as stop:
        assert stop.code == 0
print(sorted({HEAVY} & set(sys.modules)))
""")
    assert all(f"nnkit {each} " in output for each in commands)
    assert output.endswith("\n[]\n")


def test_every_name_is_there_when_asked_for_and_only_files_need_audio_libraries():
    output = python("""
import sys, nnkit
assert set(nnkit.__all__) <= set(dir(nnkit))
for name in sorted(set(nnkit.__all__) - {"formats", "load", "save"}):
    getattr(nnkit, name)
nnkit.tables.read_table, nnkit.plots.curves
print(sorted({"soundfile", "pydantic", "typer", "matplotlib"} & set(sys.modules)))
from nnkit import *
assert load is nnkit.formats.load and LSTM is layers.LSTM
""")
    assert output == "[]\n"


@pytest.mark.parametrize("name", ["lstm", "__main__", "a.b", ""])
def test_another_name_is_an_attribute_error(name):
    with pytest.raises(AttributeError, match="has no attribute"):
        getattr(nnkit, name)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("trian", "No such command 'trian'.*See 'nnkit --help'"),
        ("info", "Missing argument.*See 'nnkit info --help'"),
        ("info m --node x", "No such option.*--node.*See 'nnkit info --help'"),
        ("convert a b", "Missing option '--to'.*kaldi-text"),
        ("convert a b --to", "'--to' requires an argument"),
        ("init a b --seed x", "Invalid value for '--seed'"),
    ],
)
def test_a_usage_error_is_one_line(capsys, arguments, message):
    status, report = failure(capsys, *arguments.split())
    assert status == 2
    assert re.search(message, report)


def test_no_arguments_give_the_help_and_a_failure(capsys):
    with pytest.raises(SystemExit, match="2"):
        main([])
    assert "factorise" in capsys.readouterr().out


def test_a_name_that_the_system_refuses_is_one_line(capsys, tmp_path):
    status, report = failure(capsys, "init", "config", tmp_path / ("x" * 300))
    assert status == 1
    assert report.endswith("xxx: File name too long.\n")


@pytest.fixture
def model_file(tmp_path):
    g = nnkit.Builder(rngs=nnx.Rngs(0))
    g.layer(nnkit.layers.Affine, g.input("input", 2), out_features=2, tags="output")
    nnkit.save(g.build(), tmp_path / "model")
    return tmp_path / "model"


def test_a_closed_pipe_is_one_line(model_file):
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run([*NNKIT, "info", model_file], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert result.returncode == 1
    assert re.fullmatch(b"nnkit: error: .*closed the pipe.*\n", result.stderr)


def test_ctrl_c_is_one_line_and_leaves_no_output(model_file, tmp_path):
    os.mkfifo(features := tmp_path / "features")
    # A shell's background job would inherit an ignored SIGINT.
    code = "import signal as s, nnkit.cli as c; s.signal(s.SIGINT, s.default_int_handler); c.main()"
    arguments = "compute", model_file, f"ark:{features}", f"ark:{tmp_path}/out"
    with subprocess.Popen(
        [sys.executable, "-c", code, *arguments], stderr=subprocess.PIPE
    ) as process:
        # Opening returns once the command has opened its end.
        with features.open("wb"):
            process.send_signal(signal.SIGINT)
        assert process.communicate()[1] == b"nnkit: error: Interrupted.\n"
    assert process.returncode == 130
    assert {each.name for each in tmp_path.iterdir()} == {"features", "model"}
