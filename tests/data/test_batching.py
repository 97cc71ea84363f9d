import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from nnkit.data import Batcher, Vocabulary


@given(st.lists(st.integers(0, 1000), min_size=1, max_size=60), st.integers(1, 9))
def test_an_epoch_holds_each_utterance_once_in_few_shapes(lengths, batch_size):
    features = [np.full((length, 2), index + 1.0) for index, length in enumerate(lengths)]
    labels = [[index + 1] * (index % 4) for index in range(len(lengths))]
    batcher = Batcher(features, labels, batch_size=batch_size)
    batches, seen = list(batcher.epoch(np.random.default_rng(0))), []
    assert len(batches) == len(batcher)
    assert len({(batch.features.shape, batch.labels.shape) for batch in batches}) <= 5
    for batch in batches:
        assert len(batch.features) <= batch_size
        for frames, length, ids, count, index in zip(*batch, strict=True):
            if index < 0:
                assert length == count == 0
                continue
            np.testing.assert_array_equal(frames[:length], features[index])
            assert ids[:count].tolist() == labels[index]
            seen.append(index)
    assert sorted(seen) == list(range(len(lengths)))


def test_epochs_mix_the_utterances_anew():
    batcher = Batcher([np.zeros((40 + index % 20, 1)) for index in range(64)], batch_size=8)
    rng = np.random.default_rng(0)
    first, second = ({frozenset(b.indices) for b in batcher.epoch(rng)} for _ in range(2))
    assert not first & second


def test_long_recordings_go_in_smaller_batches():
    batcher = Batcher([np.zeros((50_000, 1))] * 3 + [np.zeros((30, 1))] * 32, batch_size=32)
    assert {batch.features.shape for batch in batcher.epoch()} == {(1, 50_000, 1), (32, 30, 1)}


def test_rounded_shapes_recur_and_hold_the_same_utterances():
    for rows, frames in (7, 400), (8, 512):
        (batch,) = Batcher([np.ones((frames, 1))] * rows, batch_size=32, round_shapes=True).epoch()
        assert (batch.features.shape, batch.features.sum()) == ((8, 512, 1), rows * frames)
        assert batch.indices.tolist() == [*range(rows), *[-1] * (8 - rows)]


@given(st.lists(st.text("abé語", min_size=1), min_size=1), st.sampled_from(["words", "characters"]))
def test_tokens_round_trip_and_avoid_the_blank(words, unit):
    vocabulary = Vocabulary.build([words], unit)
    ids = vocabulary.encode(words)
    assert set(ids) == set(range(1, vocabulary.size))
    assert vocabulary.decode(ids) == tuple(words)
