import gc
import os
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import soundfile

from nnkit._core.errors import InputError
from nnkit.data import (
    CmvnConfig,
    FeatureConfig,
    Utterance,
    cache,
    cache_feature_table,
    cache_features,
    load_features,
    read_data_directory,
    read_feature_table,
)
from tests.helpers import noise
from tests.tables.samples import write

CONFIG = FeatureConfig(sample_rate=8000)
FRAMES = {"c": noise(0, 5, 4), "empty": np.zeros((0, 0)), "a": noise(1, 9, 4), "b": noise(2, 1, 4)}


@pytest.fixture(autouse=True)
def _small_shards(monkeypatch):
    monkeypatch.setattr(cache, "MAX_SHARD_UTTERANCES", 2)


@pytest.fixture
def utterances(tmp_path):
    """Four shards' worth. The first utterance is too short for a frame."""
    for index in range(8):
        soundfile.write(tmp_path / f"{index}.wav", noise(index, 100 + 700 * index) / 8, 8000)
    return [Utterance(f"u{index}", tmp_path / f"{index}.wav") for index in range(8)]


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "out" / "features"


@pytest.fixture
def tables(tmp_path):
    write(f"ark,scp:{tmp_path}/feats.ark,{tmp_path}/feats.scp", FRAMES)
    write(f"ark:{tmp_path}/cmvn.ark", dict.fromkeys(FRAMES, np.full((2, 5), 2.0)))
    return tmp_path


def assert_same(store, expected):
    assert store.lengths.tolist() == [len(each) for each in expected]
    for found, wanted in zip(store, expected, strict=True):
        np.testing.assert_array_equal(found, wanted, strict=True)


def files(folder):
    return {(path.name, path.stat().st_ino, path.stat().st_mtime_ns) for path in folder.iterdir()}


def test_a_store_is_a_sequence_of_the_features(utterances, folder):
    store, expected = cache_features(utterances, CONFIG, folder), load_features(utterances, CONFIG)
    assert_same(store, expected)
    assert (len(store), store.dimension, store[0].shape) == (8, 23, (0, 23))
    assert_same(store.select([5, 2, 5]).select(np.array([1, 0])), [expected[2], expected[5]])
    assert_same(store[::-3], expected[::-3])
    assert_same(store.select([]), [])
    np.testing.assert_array_equal(store.read(-1, 3, 20), expected[-1][3:20])
    with pytest.raises(IndexError):
        store[8]
    with ThreadPoolExecutor(4) as pool:
        assert_same(store.select([*range(8)] * 20), [*pool.map(store.read, [*range(8)] * 20)])


def test_the_fingerprint_is_of_the_features_alone(utterances, folder, tmp_path, monkeypatch):
    store = cache_features(utterances, CONFIG, folder)
    copies = [Utterance("k", Path(shutil.copy(u.path, f"{u.path}.copy"))) for u in utterances]
    monkeypatch.setattr(cache, "MAX_SHARD_UTTERANCES", 3)
    assert cache_features(copies, CONFIG, None).fingerprint == store.fingerprint
    assert cache_features(copies[2:], CONFIG, None).fingerprint == store[2:].fingerprint
    assert store[::-1].fingerprint != store.fingerprint
    soundfile.write(copies[3].path, noise(9, 2200) / 8, 8000, format="WAV")
    assert cache_features(copies, CONFIG, None).fingerprint != store.fingerprint


def test_a_rerun_makes_only_what_is_missing_or_cut(utterances, folder):
    cache_features(utterances, CONFIG, folder)
    before, (removed, cut, *_) = files(folder), folder.iterdir()
    removed.unlink()
    os.truncate(cut, cut.stat().st_size - 92)
    assert_same(cache_features(utterances, CONFIG, folder), load_features(utterances, CONFIG))
    assert {name for name, *_ in files(folder) - before} == {removed.name, cut.name}


def flip(path, place):
    content = bytearray(path.read_bytes())
    content[place] ^= 0x10
    path.write_bytes(content)


def test_a_flipped_bit_anywhere_is_made_again_with_one_warning(utterances, folder, caplog):
    expected = load_features(utterances, CONFIG)
    fingerprint = cache_features(utterances, CONFIG, folder).fingerprint
    shard = max(folder.iterdir(), key=lambda path: path.stat().st_size)
    # Among the frames, and then in each entry's length and digest.
    for place in *np.random.default_rng(0).integers(0, shard.stat().st_size, 5), -48, -30, -17, -1:
        flip(shard, place)
        before = files(folder)
        caplog.clear()
        assert_same(store := cache_features(utterances, CONFIG, folder), expected)
        assert store.fingerprint == fingerprint
        assert {name for name, *_ in files(folder) - before} == {shard.name}
        assert caplog.messages == [f"{shard}: is damaged; the features are made again."]


def test_a_shard_that_changes_while_in_use_is_checked_again(utterances, folder):
    store = cache_features(utterances[1:2], CONFIG, folder)
    expected, (shard,) = store[0], folder.iterdir()
    Path(shutil.copy(shard, folder / "copy")).replace(shard)
    np.testing.assert_array_equal(store.read(0, 2, 4), expected[2:4])
    flip(shard, 0)
    with pytest.raises(InputError, match="cached features are damaged"):
        store.read(0, 2, 4)


def test_changed_input_is_never_served_stale(utterances, folder):
    first = cache_features(utterances, CONFIG, folder)
    expected, path = list(first), utterances[3].path
    status = path.stat()
    soundfile.write(path, noise(9, 2200) / 8, 8000)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert path.stat().st_size == status.st_size
    segment = [*utterances[:-1], replace(utterances[-1], start=0.1)]
    other = FeatureConfig(sample_rate=8000, low_frequency=60)
    for corpus, config in [(utterances, CONFIG), (segment, CONFIG), (utterances, other)]:
        assert_same(cache_features(corpus, config, folder), load_features(corpus, config))
    assert_same(first, expected)


def test_a_command_runs_again_only_when_a_file_that_it_names_changes(utterances, monkeypatch):
    monkeypatch.chdir(utterances[0].path.parent)
    command = "echo >> $RUNS; cat<'7.wav' |"
    monkeypatch.setenv("RUNS", "runs")
    parts = [Utterance(f"u{n}", Path(), n / 10, n / 10 + 0.1, command=command) for n in range(5)]
    for _ in range(2):
        cache_features(parts, CONFIG, Path("cache"), allow_commands=True)
    assert Path("runs").read_text() == "\n"
    shutil.copy("6.wav", "7.wav")
    expected = load_features([replace(u, path=Path("6.wav"), command=None) for u in parts], CONFIG)
    assert_same(cache_features(parts, CONFIG, Path("cache"), allow_commands=True), expected)
    with pytest.raises(InputError, match="only with --allow-commands"):
        cache_features(parts, CONFIG, Path("cache"))


def test_stored_features_follow_their_archive_and_statistics(tables, folder):
    means = CmvnConfig(means=True)

    def check(cmvn):
        keys, store = cache_feature_table(tables, cmvn, folder)
        assert (keys, store.dimension) == (list(FRAMES), 4)
        assert_same(store, list(read_feature_table(tables, cmvn).values()))
        return store.fingerprint

    fingerprints = {check(CmvnConfig()), check(means)}
    write(f"ark:{tables}/cmvn.ark", dict.fromkeys(FRAMES, np.arange(1.0, 11).reshape(2, 5)))
    fingerprints.add(check(means))
    write(f"ark:{tables}/feats.ark", {key: 2 * frames for key, frames in FRAMES.items()})
    assert len(fingerprints | {check(means)}) == 4


def test_faults_in_stored_features_are_named(tables, folder):
    listed = read_data_directory(tables, stored_features=True)
    with pytest.raises(InputError, match=r"c has dimension 4, but features\.dimension is 5"):
        cache_features(listed, FeatureConfig(kind="table", dimension=5), folder)
    bad = FRAMES | {"empty": np.ones((2, 3)), "b": np.full((2, 4), np.nan)}
    write(f"ark,scp:{tables}/feats.ark,{tables}/feats.scp", bad)
    with pytest.raises(InputError, match=r"empty has dimension 3.*\n.*b has values that are NaN"):
        cache_feature_table(tables, CmvnConfig(), folder)
    assert not folder.parent.exists()


def test_bad_audio_is_all_named_and_leaves_no_folder(utterances, folder):
    for index in 0, 2, 4, 7:
        utterances[index].path.write_text("words")
    with pytest.raises(InputError, match=r"^u0: .*\nu2: .*\nu4: .*\nu7: .*7.wav: cannot be read"):
        cache_features(utterances, CONFIG, folder)
    assert not folder.parent.exists()


def test_a_missing_file_is_found_before_any_work(utterances, folder):
    utterances[7].path.unlink()
    with pytest.raises(InputError, match=r"^u7: .*no such file"):
        cache_features(utterances, CONFIG, folder)
    assert not folder.parent.exists()


def test_a_temporary_folder_lives_as_long_as_any_view(utterances, tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    view = cache_features(utterances, CONFIG, None)[1:3]
    gc.collect()
    assert_same(view, load_features(utterances[1:3], CONFIG))
    del view
    assert not any(scratch.iterdir())


@pytest.mark.parametrize("shared_disk", [True, False])
def test_a_process_makes_its_share_and_then_what_is_missing(utterances, folder, shared_disk):
    made = []

    def barrier():
        made.append(files(folder))
        if shared_disk:
            cache_features(utterances, CONFIG, folder, share=(1, 2))
        made.append(files(folder))

    store = cache_features(utterances, CONFIG, folder, share=(0, 2), barrier=barrier)
    assert [len(each) for each in made] == [2, 4 if shared_disk else 2]
    assert made[1] <= files(folder)
    assert_same(store, load_features(utterances, CONFIG))


@pytest.mark.parametrize("index", [0, 1])
def test_every_process_reaches_the_barrier_and_the_fault(utterances, folder, index):
    utterances[0].path.write_text("words")
    arrived = []
    with pytest.raises(InputError, match=r"^u0: "):
        cache_features(
            utterances, CONFIG, folder, share=(index, 2), barrier=lambda: arrived.append(index)
        )
    assert arrived == [index]


def test_a_write_that_fails_leaves_nothing_wrong(utterances, folder):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))
    try:
        with pytest.raises(InputError, match=r"\.features: cannot be written: File too large"):
            cache_features(utterances, CONFIG, folder)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {path.suffix for path in folder.iterdir()} == {".features"}
    assert_same(cache_features(utterances, CONFIG, folder), load_features(utterances, CONFIG))


def test_a_kill_in_mid_shard_keeps_the_finished_ones(utterances, folder):
    expected, path = load_features(utterances, CONFIG), utterances[5].path
    command = f'test -z "$DOOMED" || kill -9 "$DOOMED"; cat {path} |'
    utterances[5] = Utterance("u5", path, command=command)
    program = f"""
import os
from pathlib import PosixPath
from nnkit.data import *
from nnkit.data import cache
os.environ["DOOMED"] = str(os.getpid())
cache.MAX_SHARD_UTTERANCES, cache.MAX_THREADS = 2, 1
config, folder = FeatureConfig(sample_rate=8000), PosixPath("{folder}")
cache_features({utterances}, config, folder, allow_commands=True)
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == -signal.SIGKILL
    before = files(folder)
    assert sorted(path.suffix for path in folder.iterdir()) == [".features"] * 2 + [".partial"]
    assert_same(cache_features(utterances, CONFIG, folder, allow_commands=True), expected)
    assert (len(files(folder)), len(before & files(folder))) == (4, 2)


def test_a_store_whose_files_were_removed_says_so(utterances, folder):
    store = cache_features(utterances, CONFIG, folder)
    shutil.rmtree(folder)
    with pytest.raises(InputError, match="cached features cannot be read"):
        store[1]


def test_memory_does_not_grow_with_a_recording(tmp_path):
    def peak(seconds):
        soundfile.write(tmp_path / "a.wav", noise(0, 8000 * seconds) / 8, 8000)
        tracemalloc.start()
        try:
            cache_features([Utterance("a", tmp_path / "a.wav")], CONFIG, None)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(200) < 1.2 * peak(20)
