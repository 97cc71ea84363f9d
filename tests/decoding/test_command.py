import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
from scipy.signal import resample_poly

from nnkit import cli
from nnkit.data import compute_features, read_audio
from tests.decoding import models


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    models.record("a.wav", 0, 0.6), models.record("my b.flac", 1, 0.55)

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            cli.main(["decode", *map(str, arguments)])
        return stop.value.code, *capsys.readouterr()

    return run


def said(recogniser, samples):
    return " ".join(recogniser.transcribe([compute_features(samples, recogniser.features)])[0])


@pytest.mark.parametrize("kind", ["ctc", "transducer"])
def test_files_need_no_directory(run, model_files, recognisers, kind):
    a, b = (said(recognisers[kind], read_audio(name, 8000)) for name in ("a.wav", "my b.flac"))
    assert run(model_files[kind], "my b.flac", "a.wav") == (0, f"my%20b.flac {b}\na.wav {a}\n", "")


def test_stereo_at_another_rate_is_converted_when_asked(run, model_files, recognisers):
    both = np.stack([models.speech(0, 0.6), models.speech(1, 0.6)], axis=1)
    soundfile.write("c.wav", resample_poly(both, 6, 1), 48000)
    status, _, report = run(model_files["ctc"], "c.wav")
    assert status == 1
    assert re.fullmatch(r"nnkit: error: c\.wav: the sample .*--resample --channel 0\.\n", report)
    expected = [
        said(recognisers["ctc"], read_audio("c.wav", 8000, channel=channel, resample=True))
        for channel in (0, 1)
    ]
    assert expected[0] != expected[1]
    for channel, words in enumerate(expected):
        found = run(model_files["ctc"], "c.wav", "--resample", "--channel", channel)
        assert found == (0, f"c.wav {words}\n", "")


def test_word_errors_are_pooled_over_the_transcribed(run, model_files, recognisers):
    words = said(recognisers["ctc"], read_audio("a.wav", 8000))
    Path("wav.scp").write_text("a a.wav\nb a.wav\nc a.wav\n")
    Path("text").write_text(f"a {words}\nc {words} vier\n", encoding="utf-8")
    count = 2 * len(words.split()) + 1
    assert run(model_files["ctc"], "--data", ".")[2] == (
        f"WER {1 / count:.2%} [ 1 / {count}, 0 ins, 1 del, 0 sub ] "
        "(1 without a transcript not scored)\n"
    )


@pytest.mark.parametrize("kind", ["ctc", "transducer"])
def test_n_best_lists_are_written_whole_or_not_at_all(run, model_files, kind):
    options = model_files[kind], "--beam", 3, "--nbest", "lists"
    assert run(*options, "a.wav", "missing.wav")[0] == 1
    assert not Path("lists").exists()
    _, output, _ = run(*options, "a.wav", "my b.flac")
    lists = [json.loads(line) for line in Path("lists").read_bytes().splitlines()]
    assert [len(each["hypotheses"]) for each in lists] == [3, 3]
    best = [" ".join([each["key"], *each["hypotheses"][0]["words"]]) for each in lists]
    assert best == output.splitlines()
    first = lists[0]["hypotheses"][0]
    assert len(first["seconds"]) == len(first["tokens"]) > 0
    assert 0 < max(first["seconds"]) < soundfile.info("a.wav").duration


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "either audio files or --data DIR"),
        ("a.wav --data .", "not both"),
        (".", "is a directory; pass a data directory with --data"),
        ("nowhere.wav", "nowhere.wav: no such file"),
        ("a.wav --channel 1", "a.wav: has no channel 1"),
        ("a.wav --mbr", "pass --beam"),
    ],
)
def test_a_mistake_is_one_line(run, model_files, arguments, message):
    status, output, report = run(model_files["ctc"], *arguments.split())
    assert (status, output) == (1, "")
    assert re.fullmatch(f"nnkit: error: .*{message}.*\n", report)


def test_tables_paths_and_output_are_utf_8_in_an_ascii_locale(run, model_files):
    Path("wav.scp").write_text(f"zoë {Path('a.wav').rename('三.wav')}\n", encoding="utf-8")
    expected = run(model_files["ctc"], "--data", ".")[1].encode()
    assert not expected.removeprefix("zoë".encode()).isascii()
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-m", "nnkit", "decode", model_files["ctc"], "--data", "."]
    assert subprocess.check_output(command, env=ascii_only) == expected


@pytest.fixture
def with_bad(run, recognisers):
    """A directory whose second and fourth recordings are bad. Returns the good ones' words."""
    Path("cut.wav").write_bytes(Path("a.wav").read_bytes()[:-100])
    Path("wav.scp").write_text("a a.wav\nb cut.wav\nc a.wav\nd missing.wav\n")
    words = said(recognisers["ctc"], read_audio("a.wav", 8000))
    Path("text").write_text(f"a {words}\nb twee twee\nc {words}\n", encoding="utf-8")
    return words


def test_the_recordings_before_a_bad_one_are_printed(run, model_files, with_bad):
    status, output, report = run(model_files["ctc"], "--data", ".")
    assert (status, output) == (1, f"a {with_bad}\n")
    assert re.fullmatch(r"nnkit: error: b: .*truncated.\nnnkit: error: d: .*no such.*\n", report)
    for bad in "cut.wav", ".":
        assert run(model_files["ctc"], "a.wav", bad, "a.wav")[:2] == (1, f"a.wav {with_bad}\n")


def test_skipped_recordings_are_named_and_their_words_are_deletions(run, model_files, with_bad):
    status, output, report = run(model_files["ctc"], "--data", ".", "--skip-bad")
    assert (status, output) == (0, f"a {with_bad}\nc {with_bad}\n")
    cut, missing, summary, errors = report.splitlines()
    assert cut.startswith("nnkit: skipped: b: cut.wav: is shorter")
    assert missing.startswith("nnkit: skipped: d: missing.wav: no such file")
    assert summary == "nnkit: skipped 2 of 4 recordings; their words count as deleted."
    assert f"[ 2 / {2 * len(with_bad.split()) + 2}, 0 ins, 2 del, 0 sub ]" in errors


def test_skipping_every_recording_is_a_failure(run, model_files, with_bad):
    status, output, report = run(model_files["ctc"], "cut.wav", "missing.wav", "--skip-bad")
    assert (status, output) == (1, "")
    assert report.endswith("error: no recording could be decoded.\n")


def test_what_is_said_of_an_empty_transcript_is_inserted(run, model_files, recognisers):
    count = len(said(recognisers["ctc"], read_audio("a.wav", 8000)).split())
    Path("wav.scp").write_text("a a.wav\n"), Path("text").write_text("a\n")
    assert f"[ {count} / 0, {count} ins, 0 del" in run(model_files["ctc"], "--data", ".")[2]
