import dataclasses
import tracemalloc

import numpy as np
import pytest
from scipy.special import log_softmax

from nnkit.ctc.search import PrefixSearch
from nnkit.data import compute_features
from tests.decoding import models
from tests.helpers import noise

FRAMES = compute_features(models.speech(0, 2.6) * 32768, models.FEATURES)[:256]


def fed(stream, frames):
    for part in np.split(frames, [1, 1, 20, 150]):
        stream.feed(part)
    return stream.finish()


@pytest.mark.parametrize(("kind", "beam"), [("ctc", None), ("ctc", 3), ("transducer", None)])
def test_a_stream_gives_the_words_of_the_whole_utterance(recognisers, kind, beam):
    recogniser = recognisers[kind]
    # These end on a chunk's edge, and at each place in a stack of three frames.
    utterances = [FRAMES[:length] for length in (256, 200, 201, 1, 0)]
    expected = recogniser.transcribe(utterances, beam)
    assert len(set(expected[0])) > 1
    assert [fed(recogniser.stream(beam, chunk_frames=128), each) for each in utterances] == expected


def test_a_transducer_s_stream_outgrows_its_first_token_axis(recognisers):
    """One chunk could emit 65,500 tokens, so the second needs more than the first 65,536."""
    recogniser = dataclasses.replace(recognisers["transducer"], max_symbols=100)
    frames = np.tile(FRAMES, (9, 1))
    [expected] = recogniser.transcribe([frames])
    assert len(expected) > 100
    assert fed(recogniser.stream(chunk_frames=1965), frames) == expected


@pytest.mark.parametrize("kind", ["ctc", "transducer"])
def test_a_stream_gives_the_n_best_list_of_the_whole_utterance(recognisers, kind):
    recogniser = recognisers[kind]
    [expected] = recogniser.search([FRAMES], 3, length_normalise=True)
    assert len(set(expected[0].tokens)) > 1
    fed(stream := recogniser.stream(3, length_normalise=True, chunk_frames=128), FRAMES)
    assert [each[:2] for each in stream.hypotheses] == [each[:2] for each in expected]
    scores = [[each[2:] for each in entries] for entries in (stream.hypotheses, expected)]
    np.testing.assert_allclose(*scores, rtol=1e-5)


@pytest.mark.parametrize("kind", ["ctc", "transducer"])
def test_a_stream_has_words_so_far_and_an_end(recognisers, kind):
    stream = recognisers[kind].stream(chunk_frames=128)
    assert stream.words == ()
    stream.feed(FRAMES[:200])
    early = stream.words
    assert early
    assert stream.finish()[: len(early)] == early
    with pytest.raises(ValueError, match="has finished"):
        stream.feed(FRAMES)
    with pytest.raises(ValueError, match=r"expected \(frames, 6\)"):
        recognisers[kind].stream(chunk_frames=128).feed(FRAMES[0])


@pytest.mark.parametrize("kind", ["ctc", "transducer"])
def test_a_bidirectional_model_cannot_stream(kind):
    recogniser = models.recogniser(kind, bidirectional=True)
    assert not recogniser.can_stream
    with pytest.raises(ValueError, match="needs whole utterances"):
        recogniser.stream()


def test_prefix_search_forgets_the_prefixes_that_it_drops():
    log_probs, search = log_softmax(3 * noise(0, 2000, 6), axis=1), PrefixSearch(16)
    tracemalloc.start()
    search.advance(log_probs)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    tree = {}
    for tokens, steps, _ in search.transcripts():
        node = -1
        for link in zip(tokens, steps, strict=True):
            node = tree.setdefault((node, link), len(tree))
    # A link and its step, of 96 bytes, for each prefix of a survivor, and little else.
    assert held < 1.5 * 96 * len(tree)
