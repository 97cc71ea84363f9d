from dataclasses import dataclass

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import nnkit
from nnkit import transducer
from nnkit.transducer import fused_rnnt_loss, pruned_rnnt_loss
from tests.helpers import assert_close, noise
from tests.transducer.reference import (
    alignments,
    enumerated_loss,
    logits_of,
    path_scores,
    random_labels,
    random_sides,
)

# Whole, an empty transcript, more labels than frames, one frame, and one frame with no labels.
FRAMES, COUNTS = np.array([5, 4, 2, 1, 1]), np.array([4, 0, 4, 3, 0])
WEIGHTS = np.float32([1, -2, 0.5, 3, 1])


def with_gradient(loss, *arguments):
    """The losses, and the gradient of a weighted sum of them."""

    def run(*arguments):
        losses, pull_back = jax.vjp(loss, *arguments)
        return losses, pull_back(jnp.resize(WEIGHTS, losses.shape).astype(losses.dtype))

    return jax.jit(run)(*arguments)


def spoilt(array, lengths, axis=1, value=np.nan):
    padding = np.arange(array.shape[axis])[None] >= lengths[:, None]
    others = [each for each in range(1, array.ndim) if each != axis]
    return np.where(np.expand_dims(padding, others), value, array).astype(array.dtype)


@pytest.mark.parametrize("blank", [0, 2, -1])
def test_the_loss_and_its_gradient_match_enumeration_whatever_the_padding(blank):
    logits, labels = 3 * noise(0, 5, 5, 5, 6), random_labels(0, 5, 4, 6, blank)
    expected = with_gradient(lambda x: enumerated_loss(x, labels, FRAMES, COUNTS, blank), logits)
    garbage = spoilt(spoilt(logits, FRAMES), COUNTS + 1, 2, np.inf)
    labels = spoilt(labels, COUNTS, value=-999)
    found = with_gradient(
        lambda x: nnkit.rnnt_loss(x, labels, FRAMES, COUNTS, blank=blank), garbage
    )
    assert_close(found, expected)


@pytest.mark.parametrize(("shape", "blank"), [((3, 60, 21, 30), 0), ((4, 9, 31, 5), 4)])
def test_torchaudio_agrees(torchaudio, shape, blank):
    batch, time, positions, tokens = shape
    logits, labels = 2 * noise(1, *shape), random_labels(1, batch, positions - 1, tokens, blank)
    frames, counts = (
        np.linspace(size, 2, batch).astype(np.int32) for size in (time, positions - 1)
    )
    losses, gradient = torchaudio(logits, labels, frames, counts, blank)

    def loss(logits):
        return nnkit.rnnt_loss(logits, labels, frames, counts, blank=blank)

    assert_close(loss(logits), losses)
    assert_close(jax.grad(lambda x: loss(x).sum())(logits), gradient, 1e-4)


def test_a_long_lattice_keeps_its_precision(float64):
    logits, labels = noise(2, 1, 1500, 201, 3), random_labels(2, 1, 200, 3)
    exact = with_gradient(lambda x: nnkit.rnnt_loss(x, labels), logits.astype(np.float64))
    found = with_gradient(lambda x: nnkit.rnnt_loss(x, labels), logits)
    assert (found[0].dtype, exact[0].dtype) == (np.float32, np.float64)
    assert_close(found[0], exact[0])
    assert_close(found[1], exact[1], 1e-3)


def test_bfloat16_logits_lose_nothing_more_in_the_lattice():
    logits, labels = jnp.asarray(noise(3, 5, 90, 5, 6), jnp.bfloat16), random_labels(3, 5, 4, 6)
    losses, (gradient,) = with_gradient(lambda x: nnkit.rnnt_loss(x, labels), logits)
    expected = with_gradient(lambda x: nnkit.rnnt_loss(x, labels), logits.astype(np.float32))
    assert (losses.dtype, gradient.dtype) == (np.float32, jnp.bfloat16)
    assert_close(losses, expected[0], 1e-6)
    assert_close(gradient, expected[1], 2**-8)


def test_impossible_tokens_and_transcripts():
    logits, labels = noise(4, 3, 3, 3, 4), np.array([[1, 2], [3, 3], [1, 1]])
    logits[:2, 0, :, 1] = logits[:2, :, :, 3] = -np.inf
    losses, (gradient,) = with_gradient(lambda x: nnkit.rnnt_loss(x, labels, [3, 3, 0]), logits)
    finite = np.maximum(logits[:1], -1e4)
    expected = with_gradient(lambda x: enumerated_loss(x, labels[:1], [3], [2]), finite)
    assert_close((losses[:1], gradient[:1]), expected)
    assert np.isposinf(losses[1:]).all()
    assert not gradient[1:].any()


@pytest.mark.parametrize("shape", [(0, 3, 2), (2, 0, 0), (2, 3, 0)])
def test_empty_axes(shape):
    sides, labels = random_sides(0, *shape, 4), np.ones((shape[0], shape[2]), int)
    simple = [noise(0, *side.shape[:2], 4) for side in sides[1:]]
    expected = -jax.nn.log_softmax(logits_of(*sides))[:, :, 0, 0].sum(axis=1)
    assert_close(nnkit.rnnt_loss(logits_of(*sides), labels), expected)
    assert_close(fused_rnnt_loss(*sides, labels), expected)
    assert_close(pruned_rnnt_loss(*sides, simple, labels).pruned, expected)
    assert transducer.rnnt_align(*sides, labels).frames.shape == labels.shape


@pytest.mark.parametrize("label", [0, 4, -1])
def test_a_transcript_with_no_label_in_it_is_never_scored(label):
    logits, labels = noise(0, 2, 3, 3, 4), np.array([[1, 2], [3, label]])
    with pytest.raises(ValueError, match=rf"labels\[1, 1\] is {label}, .* other than the blank"):
        nnkit.rnnt_loss(logits, labels, [3, 3], [2, 2])
    assert np.isnan(jax.jit(nnkit.rnnt_loss)(logits, labels)).tolist() == [False, True]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labels": np.ones((2, 3), int)}, r"labels has shape \(2, 3\), expected \(2, 2\)"),
        ({"labels": np.ones((2, 2))}, "labels has dtype float64"),
        ({"frame_lengths": [3, 4]}, r"frame_lengths\[1\] is 4"),
        ({"label_lengths": [3, 1]}, r"label_lengths\[0\] is 3"),
        ({"blank": 4}, "blank is 4"),
        ({"fast_emit": -1}, "fast_emit is -1"),
        ({"logits": noise(0, 2, 3, 4)}, "logits has shape"),
    ],
)
def test_a_bad_argument_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        nnkit.rnnt_loss(**{"logits": noise(0, 2, 3, 3, 4), "labels": np.ones((2, 2), int)} | change)


def test_fast_emit_scales_the_gradient_of_label_edges_alone():
    logits, labels = noise(5, 1, 4, 3, 5), [2, 3]

    def reference(logits):
        log_probs = jax.nn.log_softmax(logits[0])
        extra = jnp.where(np.arange(5)[None, None] == 0, 0, 0.3 * log_probs)
        scores = path_scores(log_probs + extra - jax.lax.stop_gradient(extra), labels, 0)
        return -jax.nn.logsumexp(scores)[None]

    found = with_gradient(lambda x: nnkit.rnnt_loss(x, [labels], fast_emit=0.3), logits)
    assert_close(found, with_gradient(reference, logits))


@pytest.mark.parametrize("options", [{}, {"rank": 3, "activation": "relu"}], ids=str)
def test_the_fused_loss_is_the_loss_of_the_logits(options):
    """With several tiles on each axis, several steps on a CPU, and tiles too unlikely to visit."""
    frames, counts = np.array([70, 33, 2, 1, 0]), np.array([40, 0, 40, 17, 0])
    joint, encoded, predicted = random_sides(6, 5, 70, 40, 600, **options)
    targets, settings = (random_labels(6, 5, 40, 600, 3), frames, counts), {"blank": 3}
    settings["fast_emit"] = 0.1
    expected = with_gradient(
        lambda *sides: nnkit.rnnt_loss(logits_of(*sides), *targets, **settings),
        *(joint, encoded, predicted),
    )
    found = with_gradient(
        lambda *sides: fused_rnnt_loss(*sides, *targets, **settings),
        *(joint, spoilt(encoded, frames), spoilt(predicted, counts + 1)),
    )
    assert_close(found[0], expected[0])
    assert_close(found[1], expected[1], 1e-4)


def test_the_tiles_that_the_backward_pass_skips_are_below_rounding(float64):
    joint, *inputs = sides = jax.tree.map(np.float64, random_sides(7, 1, 150, 90, 9))
    labels, tiles = random_labels(7, 1, 90, 9), []

    @jax.tree_util.register_dataclass
    @dataclass(frozen=True)
    class Counting(transducer.JointWeights):
        def __call__(self, encoded, predicted):
            # The tiles that only fill out a step are zero.
            jax.debug.callback(tiles.append, encoded.any(axis=(1, 2, 3)).sum())
            return super().__call__(encoded, predicted)

    def counted(function, *arguments):
        tiles.clear()
        result = jax.block_until_ready(function(*arguments))
        jax.effects_barrier()
        return result, sum(map(int, tiles))

    def loss(*sides):
        return fused_rnnt_loss(*sides, labels)[0]

    (_, pull_back), forward = counted(jax.vjp, loss, Counting(joint.kernel, joint.bias), *inputs)
    gradients, backward = counted(pull_back, 1.0)
    expected = jax.grad(lambda sides: nnkit.rnnt_loss(logits_of(*sides), labels)[0])(sides)
    assert_close(gradients, expected, 1e-12)
    assert 0 < backward < 0.8 * forward


def test_the_fused_loss_holds_no_logits():
    batch, time, count, tokens = 8, 500, 100, 1000
    sides = random_sides(0, batch, time, count, tokens, features=64)
    gradient = jax.jit(jax.grad(lambda sides, labels: fused_rnnt_loss(*sides, labels).sum()))
    compiled = gradient.lower(sides, np.ones((batch, count), int)).compile()
    allowed = 0.02 if jax.default_backend() == "cpu" else 0.25
    assert (
        compiled.memory_analysis().temp_size_in_bytes < allowed * 4 * batch * time * count * tokens
    )


def test_the_fused_loss_in_bfloat16_is_near_float32():
    sides, labels = random_sides(8, 2, 40, 20, 9), random_labels(8, 2, 20, 9)
    halves = jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.bfloat16), sides)
    losses, gradients = with_gradient(lambda *sides: fused_rnnt_loss(*sides, labels), *halves)
    rounded = jax.tree.map(lambda leaf: leaf.astype(np.float32), halves)
    expected = with_gradient(lambda *sides: fused_rnnt_loss(*sides, labels), *rounded)
    assert losses.dtype == np.float32
    chex.assert_type(jax.tree.leaves(gradients), jnp.bfloat16)
    assert_close(losses, expected[0], 2**-8)
    assert_close(gradients, expected[1], 2**-4)


@pytest.mark.parametrize("kind", ["logits", "fused", "pruned"])
@pytest.mark.parametrize("transform", ["vmap", "shard_map", "auto", "explicit"])
def test_a_batch_can_be_mapped_or_spread_over_devices(kind, transform):
    joint, *sides = random_sides(9, 4, 20, 6, 5)
    arrays = *sides, random_labels(9, 4, 6, 5), np.array([20, 3, 9, 17]), np.array([6, 6, 0, 2])

    def losses(joint, encoded, predicted, *targets):
        if kind == "logits":
            return nnkit.rnnt_loss(logits_of(joint, encoded, predicted), *targets)
        if kind == "fused":
            return fused_rnnt_loss(joint, encoded, predicted, *targets)
        simple = encoded[..., :5], predicted[..., :5]
        return sum(pruned_rnnt_loss(joint, encoded, predicted, simple, *targets, width=3)[:2])

    def mapped(joint, *arrays):
        halves = (each.reshape(2, 2, *each.shape[1:]) for each in arrays)
        return jax.vmap(lambda *half: losses(joint, *half))(*halves).ravel()

    def gradient(function):
        return jax.jit(jax.value_and_grad(lambda *each: function(*each).sum(), (0, 1, 2)))

    expected = gradient(losses)(joint, *arrays)
    if transform == "vmap":
        assert_close(gradient(mapped)(joint, *arrays), expected)
        return
    axis = jax.sharding.AxisType.Explicit if transform == "explicit" else jax.sharding.AxisType.Auto
    mesh = jax.make_mesh((2,), ("batch",), (axis,), devices=jax.devices("cpu")[:2])
    if transform == "shard_map":
        specs = {"in_specs": (P(), *[P("batch")] * 5), "out_specs": P("batch")}
        losses = jax.shard_map(losses, mesh=mesh, **specs)
    with jax.set_mesh(mesh):
        arrays = jax.device_put(arrays, NamedSharding(mesh, P("batch")))
        assert_close(gradient(losses)(joint, *arrays), expected)


def pruned_reference(sides, simple, labels, frames, counts, starts, width, smoothing):
    """Enumerates the paths that stay in the given band, and all those of the simple joint."""
    joint_scores = jax.nn.log_softmax(logits_of(*sides))
    language = jax.nn.log_softmax(simple[1])[:, None]
    simple_scores = jax.nn.log_softmax(simple[0][:, :, None] + language)
    simple_scores = (1 - smoothing) * simple_scores + smoothing * language
    offsets = np.arange(labels.shape[1] + 1)[None, None] - starts[..., None]
    inside = (offsets >= 0) & (offsets < width) | (counts > (width - 1) * frames)[:, None, None]

    def total(scores):
        rows = zip(scores, labels, frames, counts, strict=True)
        return -jnp.stack([jax.nn.logsumexp(path_scores(s[:t], y[:u], 0)) for s, y, t, u in rows])

    return total(jnp.where(inside[..., None], joint_scores, -1e4)) + 0.5 * total(simple_scores)


@pytest.mark.parametrize("width", [2, 3, 9])
@pytest.mark.slow
def test_the_pruned_loss_sums_the_paths_in_its_band(width):
    sides, labels = random_sides(10, 5, 5, 4, 6), random_labels(10, 5, 4, 6)
    simple = 2 * noise(11, 5, 5, 6), 2 * noise(12, 5, 5, 6)

    def pruned(sides, simple):
        return pruned_rnnt_loss(*sides, simple, labels, FRAMES, COUNTS, width=width)

    def garbled(acoustic, language):
        return spoilt(acoustic, FRAMES), spoilt(language, COUNTS + 1)

    result = pruned(sides, simple)
    settings = labels, FRAMES, COUNTS, np.asarray(result.starts), width, 0.25
    expected = with_gradient(lambda *each: pruned_reference(*each, *settings), sides, simple)
    found = with_gradient(
        lambda *each: pruned(*each).pruned + 0.5 * pruned(*each).simple,
        *((sides[0], *garbled(*sides[1:])), garbled(*simple)),
    )
    assert_close(found, expected)
    exact = fused_rnnt_loss(*sides, labels, FRAMES, COUNTS)
    assert (result.pruned >= exact - 1e-4).all()
    assert (result.pruned[0] > exact[0] + 1e-3) == (width < 5)


def test_the_pruned_gradient_in_bfloat16_is_summed_in_float32():
    halves = jax.tree.map(lambda x: jnp.asarray(x, jnp.bfloat16), random_sides(1, 1, 800, 2, 6))
    simple, rounded = (noise(0, 1, 800, 6), noise(1, 1, 3, 6)), jax.tree.map(jnp.float32, halves)
    found, expected = (
        with_gradient(lambda *sides: pruned_rnnt_loss(*sides, simple, [[1, 2]]).pruned, *each)[1][2]
        for each in (halves, rounded)
    )
    assert_close(found, expected, 2**-6)


@pytest.mark.slow
def test_second_derivatives_match_finite_differences(float64):
    joint, encoded, predicted = jax.tree.map(np.float64, random_sides(2, 2, 4, 3, 6))
    targets, direction = (random_labels(2, 2, 3, 6), [4, 3], [3, 1]), noise(9, 2, 4, 6, dtype=float)

    @jax.jit
    @jax.grad
    def gradient(encoded):
        sides = joint, encoded, predicted
        pruned = pruned_rnnt_loss(*sides, (encoded, predicted), *targets, width=3)
        exact = nnkit.rnnt_loss(logits_of(*sides), *targets) + fused_rnnt_loss(*sides, *targets)
        return (exact + pruned.pruned + pruned.simple).sum()

    expected = (gradient(encoded + 1e-6 * direction) - gradient(encoded - 1e-6 * direction)) / 2e-6
    assert_close(jax.jvp(gradient, (encoded,), (direction,))[1], expected, 1e-6)


def test_narrow_labels_do_not_wrap():
    logits, labels = noise(0, 1, 2, 3, 256), np.uint8([[255, 7]])
    assert_close(jax.jit(nnkit.rnnt_loss)(logits, labels), nnkit.rnnt_loss(logits, [[255, 7]]))


def test_any_band_has_a_path_and_a_good_guide_loses_little():
    rng = np.random.default_rng(0)
    frames, counts = rng.integers(1, 31, 64), rng.integers(0, 21, 64)
    sides, labels = random_sides(13, 64, 30, 20, 6), random_labels(13, 64, 20, 6)
    wild = 30 * noise(14, 64, 30, 6), 30 * noise(15, 64, 21, 6)
    result = with_gradient(
        lambda simple: sum(pruned_rnnt_loss(*sides, simple, labels, frames, counts, width=3)[:2]),
        wild,
    )
    chex.assert_tree_all_finite(result)

    # With these sides the ReLU is linear, so the joint is the simple joint.
    simple = 4 * noise(16, 64, 30, 6), noise(17, 64, 21, 6)
    joint = transducer.JointWeights(np.eye(6, dtype=np.float32), activation="relu")
    arguments, targets = (joint, simple[0] + 30, simple[1]), (labels, frames, counts)
    exact = fused_rnnt_loss(*arguments, *targets)
    result = pruned_rnnt_loss(*arguments, simple, *targets, width=10, smoothing=0)
    assert_close(result.simple, exact)
    assert np.median(result.pruned - exact) < 0.01


def test_alignment_and_occupancy_match_enumeration():
    sides, labels = random_sides(18, 5, 5, 4, 6), random_labels(18, 5, 4, 6)
    alignment = transducer.rnnt_align(*sides, labels, FRAMES, COUNTS)
    occupancy = transducer.rnnt_occupancy(*sides, labels, FRAMES, COUNTS)
    log_probs = np.asarray(jax.nn.log_softmax(logits_of(*sides)))
    for row, (time, count) in enumerate(zip(FRAMES, COUNTS, strict=True)):
        paths, scores = (
            alignments(time, count),
            path_scores(log_probs[row, :time], labels[row, :count], 0),
        )
        assert alignment.frames[row].tolist() == [*paths[scores.argmax()]] + [-1] * (4 - count)
        assert_close(alignment.scores[row], scores.max())
        emitted = np.zeros((5, 5))
        for path, posterior in zip(paths, jax.nn.softmax(scores), strict=True):
            emitted[list(path), range(count)] += posterior
        assert_close(occupancy.label[row], emitted)
        assert_close(occupancy.blank[row].sum(axis=1), np.arange(5) < time)


def test_a_tie_gives_one_alignment():
    zeros = jax.tree.map(np.zeros_like, random_sides(0, 1, 6, 3, 4))
    frames = transducer.rnnt_align(*zeros, [[1, 2, 3]]).frames[0].tolist()
    assert tuple(frames) in alignments(6, 3)
