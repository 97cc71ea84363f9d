"""What `nnkit.configure` and the commands set up for their process, and what nothing else does."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import nnkit
from nnkit import formats
from tests.helpers import assert_close
from tests.kaldi.helpers import archive, chain, features, write_archive

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it uses Linux's cache folder")


# Starts every script. `state()` is all that a library might change about a process.
PRELUDE = """
import gc, json, logging, os, pathlib, signal, sys, threading, warnings
import nnkit, threadpoolctl

def blas_threads():
    found = threadpoolctl.threadpool_info()
    return {each["filepath"].split("/")[-2]: each["num_threads"] for each in found}

def state():
    found = {
        "environment": dict(os.environ),
        "filters": warnings.filters,
        "hooks": [warnings.showwarning, sys.unraisablehook, sys.excepthook, threading.excepthook],
        "signals": [signal.getsignal(each) for each in signal.valid_signals()],
        "logging": [logging.root.level, logging.root.handlers, logging.getLogger("absl").disabled],
        "gc": [gc.get_threshold(), gc.isenabled(), gc.get_freeze_count()],
        "blas": blas_threads(),
        "jax": sys.modules["jax"].config.values if "jax" in sys.modules else None,
    }
    return {name: repr(value) for name, value in found.items()}

def compile_something():
    import jax
    jax.jit(lambda x: x + 1)(1)
"""


@pytest.fixture(autouse=True)
def _like_a_new_user(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in [*os.environ]:
        if name.startswith(("JAX_", "GLIBC_", "OPENBLAS_NUM_THREADS", "NNKIT_RESTARTED")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "my cache"))
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")


def script(code, **settings):
    """Runs `code` in a new Python, and returns what it left in `result`, and its stderr."""
    program = f"{PRELUDE}\nresult = None\n{code}\nprint(json.dumps(result))"
    done = subprocess.run(
        [sys.executable, "-c", program], env=os.environ | settings, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1]), done.stderr


def cache_folders():
    return {str(each.parent) for each in Path().glob("**/jit*-cache")}


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("nnkit.configure(); assert 'jax' not in sys.modules", {"my cache/nnkit/compiled"}),
        ("import jax; nnkit.configure()", {"my cache/nnkit/compiled"}),
        ("nnkit.configure(cache=False)", set()),
        ("nnkit.configure(); compile_something(); nnkit.configure(cache='b'); os.chdir('b')",
         {"my cache/nnkit/compiled", "b"}),
        ("os.environ['JAX_COMPILATION_CACHE_DIR'] = 'own'; nnkit.configure()", {"own"}),
        ("import jax; jax.config.update('jax_compilation_cache_dir', 'own'); nnkit.configure()",
         {"own"}),
    ],
)  # fmt: skip
def test_programs_are_kept_where_the_user_says_whenever_jax_is_imported(code, expected):
    script(f"{code}\ncompile_something()")
    assert cache_folders() == expected


def test_a_second_call_changes_nothing_and_the_users_settings_stay():
    (first, second, kept), _ = script("""
import jax
gc.set_threshold(123)
jax.config.update("jax_compilation_cache_max_size", 456)
nnkit.configure()
first = state()
nnkit.configure()
result = first, state(), [gc.get_threshold()[0], jax.config.jax_compilation_cache_max_size]
""")
    assert first == second
    assert kept == [123, 456]


def test_the_cache_is_bounded_and_garbage_is_collected_less_often():
    result, _ = script("""
nnkit.configure(lapack_threads=None)
import jax
result = jax.config.jax_compilation_cache_max_size, gc.get_threshold()[0]
""")
    assert result == [1 << 30, 20_000]


def test_mending_a_cache_spares_other_files_and_other_warnings():
    _, report = script("""
nnkit.configure(cache="own", lapack_threads=None)
compile_something()
for entry in pathlib.Path("own").glob("*-cache"):
    entry.write_bytes(b"cut")
pathlib.Path("own/my-cache").touch()
sys.modules["jax"].clear_caches()
compile_something()
warnings.warn("of my own")
""")
    assert "of my own" in report
    assert "Error" not in report
    assert b"cut" not in [each.read_bytes() for each in Path("own").iterdir()]
    assert Path("own/my-cache").exists()


def test_bad_options_are_refused():
    Path("open").mkdir()
    Path("open").chmod(0o777)
    with pytest.raises(ValueError, match=r"Other users can write to .*open"):
        nnkit.configure(cache="open")
    with pytest.raises(ValueError, match="lapack_threads is 0"):
        nnkit.configure(lapack_threads=0)


@pytest.mark.parametrize(
    ("call", "setting", "expected"),
    [
        ("nnkit.configure()", "", 1),
        ("nnkit.configure()", "2", 2),
        ("nnkit.configure(lapack_threads=3)", "", 3),
        ("nnkit.configure(lapack_threads=None)", "", 2),
        ("sys.argv[1:] = ['train']; nnkit.cli.main()", "", 1),
    ],
)
def test_only_jaxs_lapack_is_limited_and_only_if_the_user_has_not_chosen(call, setting, expected):
    code = f"""
import contextlib, scipy.linalg
threadpoolctl.threadpool_limits(2, "blas")
with contextlib.suppress(SystemExit):
    {call}
result = blas_threads()
"""
    threads, _ = script(code, OPENBLAS_NUM_THREADS=setting)
    if not {"numpy.libs", "scipy.libs"} <= threads.keys():
        pytest.skip("NumPy and SciPy are not Linux wheels, with an OpenBLAS each")
    assert (threads["scipy.libs"], threads["numpy.libs"]) == (expected, 2)


def test_setting_up_for_another_command_loads_no_heavy_library():
    loaded, report = script("""
sys.argv[1:] = ["info"]
try:
    nnkit.cli.main()
except SystemExit:
    result = sorted({"jax", "numpy", "scipy"} & set(sys.modules))
""")
    assert "Missing argument" in report
    assert loaded == []
    assert Path("my cache/nnkit/compiled").is_dir()


def test_orbaxs_late_errors_are_hidden_and_a_users_own_are_not():
    _, report = script("""
import asyncio, tensorstore as ts
nnkit.configure(cache=False, lapack_threads=None)

class Transport:
    def __del__(self):
        loop.call_soon(print)

async def start():
    async def transfer():
        await future
    return asyncio.ensure_future(transfer())

# As in Orbax, a TensorStore transfer ends after the loop that waits for it has closed.
promise, future = ts.Promise.new()
loop = asyncio.new_event_loop()
task = loop.run_until_complete(start())
loop.close()
promise.set_result(0)
Transport()
""")
    assert report.count("RuntimeError: Event loop is closed") == 1
    assert "Transport.__del__" in report


def test_only_an_unread_error_of_tensorstore_is_kept_from_asyncio_s_log():
    _, report = script("""
import asyncio, nnkit, tensorstore as ts
nnkit.configure(cache=False)

async def read():
    await ts.open({"driver": "zarr", "kvstore": "memory://"})

async def own():
    raise ValueError("my own task")

async def main():
    await asyncio.wait([asyncio.ensure_future(each()) for each in (read, own)])

asyncio.run(main())
""")
    assert report.count("never retrieved") == 1
    assert "my own task" in report


@pytest.fixture
def compute(tmp_path):
    (tmp_path / "config").write_text(chain(3, "Tanh dim=3"))
    formats.save_kaldi(formats.read_definition("config"), "model")

    def run(length, rspecifier="ark:in", **settings):
        """Checks the output, and says whether the program came from the cache."""
        write_archive("in", data := features(3, length))
        environment = os.environ | {"JAX_LOG_COMPILES": "1"}
        command = "-m", "nnkit", "compute", "--allow-commands", "model", rspecifier, "ark:out"
        log = subprocess.run(
            [sys.executable, *command], env=environment | settings, capture_output=True, check=True
        ).stderr.decode()
        assert_close(archive("out"), {key: np.tanh(x) for key, x in data.items()})
        assert "Error" not in log
        return "cache hit for 'jit__output'" in log

    return run


@pytest.mark.slow
def test_a_second_run_compiles_nothing_and_a_damaged_cache_mends(compute, tmp_path):
    assert [compute(20), compute(33)] == [False, True]
    assert (tmp_path / "my cache/nnkit/compiled").stat().st_mode & 0o777 == 0o700
    for entry in tmp_path.glob("my cache/nnkit/compiled/*-cache"):
        entry.write_bytes(entry.read_bytes()[:50])
    assert [compute(20), compute(20)] == [False, True]


@pytest.mark.parametrize("obstacle", ["turned off", "others can write", "no folder"])
def test_it_runs_without_a_cache(compute, tmp_path, obstacle):
    folder = tmp_path / "my cache/nnkit/compiled"
    if obstacle == "others can write":
        folder.mkdir(parents=True)
        folder.chmod(0o777)
    elif obstacle == "no folder":
        (tmp_path / "my cache").touch()
    compute(5, **({"JAX_ENABLE_COMPILATION_CACHE": "false"} if obstacle == "turned off" else {}))
    assert not [*tmp_path.glob("**/*-cache")]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("glibc.malloc.arena_max=4", "glibc.malloc.arena_max=4:glibc.malloc.hugetlb=1"),
        ("glibc.malloc.hugetlb=0", "glibc.malloc.hugetlb=0"),
    ],
)
def test_huge_pages_are_asked_for_unless_the_user_has_chosen(compute, tmp_path, given, expected):
    compute(5, "ark:printenv GLIBC_TUNABLES > seen; cat in |", GLIBC_TUNABLES=given)
    assert (tmp_path / "seen").read_text().strip() == expected


def test_a_notebook_that_runs_the_program_is_not_restarted():
    result, report = script("""
import runpy
print("started", file=sys.stderr, flush=True)
sys.argv[1:] = ["compute"]
try:
    runpy.run_module("nnkit", run_name="__main__", alter_sys=True)
except SystemExit as stop:
    result = stop.code
""")
    assert (result, report.count("started")) == (2, 1)


def test_a_command_that_a_program_calls_leaves_its_process_as_it_was():
    Path("config").write_text(chain(3, "Tanh dim=3"))
    (before, after), _ = script("""
import nnkit.cli, nnkit.formats, scipy.linalg
nnkit.formats.read_definition("config")
before = state()
try:
    nnkit.cli.main(["init", "config", "model"])
except SystemExit as stop:
    assert stop.code == 0
result = before, state()
""")
    assert before == after


@pytest.mark.slow
def test_importing_building_and_training_leave_the_process_as_it_was():
    (before, after), _ = script("""
# These have their own effects on import, which are not nnkit's.
import jax, matplotlib.figure, numpy as np, optax, orbax.checkpoint, scipy.linalg
from flax import nnx
threadpoolctl.threadpool_limits(2, "blas")
before = state()

import importlib, pkgutil
for module in pkgutil.walk_packages(nnkit.__path__, "nnkit."):
    if module.name != "nnkit.__main__":
        importlib.import_module(module.name)
nnkit.LSTM(4, 3, rngs=nnx.Rngs(0))
layer = nnkit.layers.NaturalGradientAffine(4, 3, rngs=nnx.Rngs(0))
optimiser = nnx.Optimizer(layer, optax.sgd(0.1), wrt=nnx.Param)

@nnx.jit
def step(layer, optimiser, x):
    _, grads, stats = nnkit.value_and_grad(lambda layer: (layer(x) ** 2).sum())(layer)
    nnkit.apply_stats(layer, stats)
    optimiser.update(layer, grads)

step(layer, optimiser, np.random.default_rng(0).normal(size=(5, 4)))
assert layer.preconditioner.inputs.summary()["steps"] > 0
result = before, state()
""", JAX_DISABLE_MOST_OPTIMIZATIONS="1")  # fmt: skip
    assert {name: value for name, value in after.items() if value != before[name]} == {}
