import dataclasses
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import soundfile
from flax import nnx

from nnkit import decoding
from nnkit._core.errors import InputError, NaNOutputError
from nnkit.ctc import beam_search, greedy_search
from nnkit.data import Utterance, load_features
from nnkit.data.batching import decoding_batches
from tests.decoding import models
from tests.helpers import noise


@pytest.fixture
def utterances(tmp_path):
    """The third is long enough to be streamed."""
    return [
        Utterance(f"u{index}", models.record(tmp_path / f"{index}.wav", index, seconds))
        for index, seconds in enumerate([0.6, 0.55, 83, 0.5, 0.6])
    ]


@pytest.mark.parametrize("kind", ["ctc", pytest.param("transducer", marks=pytest.mark.slow)])
def test_windows_and_streams_keep_the_words_and_their_order(recognisers, utterances, kind):
    recogniser = recognisers[kind]
    expected = recogniser.transcribe(load_features(utterances, recogniser.features), 3)
    assert len(set(expected)) == len(utterances)
    found = [each[:2] for each in decoding.decode(recogniser, utterances, 3)]
    assert found == list(zip(utterances, expected, strict=True))


def test_a_model_that_cannot_stream_takes_a_long_recording_whole(tmp_path, caplog):
    recogniser = models.recogniser("ctc", bidirectional=True)
    long = [Utterance("u", models.record(tmp_path / "a.wav", 0, 660))]
    [found] = decoding.decode(recogniser, long)
    assert [found.words] == recogniser.transcribe(load_features(long, models.FEATURES))
    assert "u: this model cannot stream, so all 65,998 frames" in caplog.text


@pytest.mark.parametrize(("seconds", "window"), [(0.1, 1024), (80, 33)])
def test_only_a_window_is_read_ahead(recognisers, tmp_path, seconds, window):
    """The manual gives its limits: 1,024 utterances, or 262,144 frames."""
    remaining = iter([models.record(tmp_path / "a.wav", 0, seconds)] * (window + 6))
    next(decoding.decode(recognisers["ctc"], remaining))
    assert len(list(remaining)) == 6


def test_windows_share_their_shapes():
    def shape(rows, frames):
        return next(decoding_batches([np.ones((frames, 1))] * rows, 1)).features.shape

    assert {shape(rows, frames) for rows in (7, 8) for frames in (400, 512)} == {(8, 512, 1)}


def test_host_memory_does_not_grow_with_a_recording(recognisers, tmp_path):
    def peak(seconds):
        path = models.record(tmp_path / "a.wav", 0, seconds)
        tracemalloc.start()
        try:
            list(decoding.decode(recognisers["ctc"], [path]))
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    list(decoding.decode(recognisers["ctc"], [models.record(tmp_path / "a.wav", 0, 90)]))
    # Less than the features of the extra time.
    assert peak(400) - peak(100) < 300 * 100 * 6 * 4


def test_every_bad_recording_is_named(recognisers, utterances):
    for index in 1, 4:
        utterances[index].path.unlink()
    with pytest.raises(InputError, match=r"^u1: .*no such file.\nu4: .*no such file.$"):
        list(decoding.decode(recognisers["ctc"], utterances))


@pytest.mark.parametrize("kind", ["ctc", "transducer"])
@pytest.mark.parametrize("index", [1, 2])
def test_nan_names_the_utterance(utterances, kind, index):
    recogniser = models.recogniser(kind)
    weights = nnx.state(recogniser.model, nnx.Param)
    nnx.update(recogniser.model, jax.tree.map(lambda weight: weight * np.nan, weights))
    with pytest.raises(ValueError, match=f"output for utterance u{index} is NaN"):
        list(decoding.decode(recogniser, [utterances[index]]))


def test_a_long_recording_that_goes_bad_late_costs_no_other(recognisers, utterances):
    expected = list(decoding.decode(recognisers["ctc"], utterances[:2] + utterances[3:]))
    soundfile.write(utterances[2].path, np.r_[models.speech(2, 90), np.nan], 8000, "FLOAT")
    transcripts = decoding.decode(recognisers["ctc"], utterances)
    assert [next(transcripts), next(transcripts)] == expected[:2]
    with pytest.raises(InputError, match=r"^u2: .*NaN"):
        next(transcripts)
    bad = []
    rest = decoding.decode(
        recognisers["ctc"], utterances, on_error=lambda each, _: bad.append(each)
    )
    assert (list(rest), bad) == (expected, utterances[2:3])


class NaNIfShort(nnx.Module):
    def __call__(self, features, lengths):
        return jnp.where((lengths < 58)[:, None, None], jnp.nan, features[..., :4]), lengths


def test_the_utterances_before_one_that_gives_nan_are_yielded(recognisers, utterances):
    """Batches are sorted by length, so the later and shorter u3 fails first."""
    recogniser = dataclasses.replace(recognisers["ctc"], model=NaNIfShort())
    transcripts = decoding.decode(recogniser, utterances[:2] + utterances[3:])
    assert next(transcripts).utterance == utterances[0]
    with pytest.raises(NaNOutputError, match="utterance u1 is NaN"):
        next(transcripts)


class Unpadded(nnx.Module):
    """Takes off each utterance's mean, and loses two frames as a "VALID" convolution does."""

    def __call__(self, features, lengths):
        valid = (jnp.arange(features.shape[1])[None] < lengths[:, None])[..., None]
        x = features[..., :4] - features[..., :4].mean(axis=1, keepdims=True, where=valid)
        return jax.nn.log_softmax(x[:, :-2] + x[:, 2:]), lengths - 2


@pytest.mark.parametrize("beam", [None, 2])
def test_what_a_model_gives_for_no_frames_is_not_searched(recognisers, beam):
    """Nine utterances leave rows that only fill the batch, and the mean of those is NaN."""
    recogniser = dataclasses.replace(recognisers["ctc"], model=Unpadded())
    features = [*noise(0, 7, 11, 6), noise(1, 1, 6), noise(2, 0, 6)]
    scores, _ = Unpadded()(np.stack(features[:7]), np.full(7, 11))
    found = [beam_search(each, beam)[0][0] if beam else greedy_search(each) for each in scores]
    expected = [*map(recogniser.vocabulary.decode, found), (), ()]
    assert recogniser.transcribe(features, beam) == expected
