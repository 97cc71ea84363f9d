"""Outputs, states and every gradient against torch.nn.LSTM, and ccv's eight cuDNN cases."""

import jax
import numpy as np
import pytest
from flax import nnx
from jax.experimental import rnn

import nnkit
from nnkit import functional as F
from tests.helpers import assert_close, noise
from tests.lstm.reference import random_stack, random_state

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


def torch_lstm(torch, spec):
    torch.manual_seed(0)
    return torch.nn.LSTM(
        spec.in_features,
        spec.hidden_features,
        spec.layers,
        bias=spec.bias,
        batch_first=True,
        bidirectional=spec.bidirectional,
        proj_size=spec.projection or 0,
    )


def run_torch(torch, peer, x, lengths, state, d_y=None, d_state=None):
    """Returns the outputs and final state, and the gradients of the weights, input and state."""
    x = torch.tensor(x, requires_grad=True)
    state = state and tuple(torch.tensor(part, requires_grad=True) for part in state)
    if lengths is None:
        y, last = peer(x, state)
    else:
        packing = torch.nn.utils.rnn
        y, last = peer(packing.pack_padded_sequence(x, lengths, True, False), state)
        y, _ = packing.pad_packed_sequence(y, True, total_length=x.shape[1])
    values = [part.detach().numpy() for part in (y, *last)]
    if d_y is None:
        return values, None
    seeds = [torch.tensor(seed) for seed in (d_y, *(d_state or ()))]
    torch.autograd.backward([y, *last][: len(seeds)], seeds)
    d_weights = {name: weight.grad.numpy() for name, weight in peer.named_parameters()}
    return values, (d_weights, x.grad.numpy(), [part.grad.numpy() for part in state or ()])


@pytest.mark.parametrize(
    ("batch", "time", "packed", "sizes"),
    [
        (1, 7, False, {}),
        (3, 9, True, {"bias": False, "projection": 4}),
        (5, 70, True, {"layers": 2, "bidirectional": True, "projection": 5}),
        (16, 41, False, {"bidirectional": True}),
        (37, 30, True, {"layers": 3}),
        (2, 300, True, {"bidirectional": True, "projection": 3}),
    ],
)
@pytest.mark.optimised
def test_values_and_gradients(torch, batch, time, packed, sizes):
    peer = torch_lstm(torch, F.LSTMSpec(6, 11, **sizes))
    lstm = nnkit.LSTM.from_torch(peer.state_dict())
    x, state = noise(0, batch, time, 6), random_state(lstm.spec, batch)
    lengths = np.random.default_rng(0).integers(1, time + 1, batch) if packed else None
    seeds = noise(1, batch, time, lstm.out_features), random_state(lstm.spec, batch, seed=2)

    values, pull_back = jax.vjp(lambda lstm, x, state: lstm(x, lengths, state), lstm, x, state)
    d_lstm, d_x, d_state = pull_back(seeds)

    expected_values, expected_gradients = run_torch(torch, peer, x, lengths, state, *seeds)
    assert_close(values, expected_values)
    assert_close(lstm(x, lengths, state), expected_values)
    assert_close((d_lstm.to_torch(), d_x, d_state), expected_gradients)


@pytest.mark.optimised
def test_round_trip_is_exact_and_shares_no_memory(torch):
    peer = torch_lstm(torch, F.LSTMSpec(64, 32, layers=2, projection=16, bidirectional=True))
    before = {name: value.numpy().copy() for name, value in peer.state_dict().items()}
    lstm = nnkit.LSTM.from_torch(peer.state_dict())
    for value in peer.state_dict().values():
        value.zero_()
    assert list(lstm.to_torch()) == list(before)
    assert_close(lstm.to_torch(), before, 0)
    assert lstm.parameter_count == sum(weight.numel() for weight in peer.parameters())


@pytest.mark.optimised
def test_from_torch_takes_parameters_and_bfloat16(torch):
    peer = torch_lstm(torch, F.LSTMSpec(3, 5)).bfloat16()
    arrays = nnkit.LSTM.from_torch(dict(peer.named_parameters())).to_torch()
    assert {array.dtype.name for array in arrays.values()} == {"bfloat16"}
    assert_close(
        arrays, {name: value.numpy() for name, value in peer.float().state_dict().items()}, 0
    )


@pytest.mark.optimised
def test_a_model_with_one_bias_loads_in_torch(torch):
    lstm = nnkit.LSTM(5, 8, layers=2, projection=3, rngs=nnx.Rngs(0))
    peer = torch_lstm(torch, lstm.spec)
    peer.load_state_dict({name: torch.from_numpy(value) for name, value in lstm.to_torch().items()})
    x = noise(0, 2, 6, 5)
    assert_close(lstm(x), run_torch(torch, peer, x, None, None)[0])


@pytest.mark.parametrize(
    ("options", "feature"),
    [
        ({"peepholes": True}, "peepholes"),
        ({"layer_norm": True}, "layer norm"),
        ({"bidirectional": True, "merge": "sum"}, "summed directions"),
        ({"projection": 4}, "projection as wide"),
        ({"projection": 5}, "projection wider"),
        ({"cell_clip": 3.0}, "cell_clip"),
        ({"zoneout": 0.1}, "zoneout"),
    ],
)
def test_to_torch_refuses_what_torch_cannot_run(options, feature):
    with pytest.raises(ValueError, match=f"has no {feature}"):
        nnkit.LSTM(3, 4, **options, rngs=nnx.Rngs(0)).to_torch()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: {f"rnn.{k}": v for k, v in d.items()}, "without a prefix"),
        (lambda d: {k: v for k, v in d.items() if k != "bias_hh_l1"}, "no 'bias_hh_l1'"),
        (lambda d: d | {"weight_hh_l1": np.ones((16, 3))}, r"weight_hh_l1.*expected \(16, 4\)"),
        (lambda d: d | {"head.weight": np.ones(2)}, "head.weight"),
    ],
)
def test_from_torch_names_a_bad_key(change, message):
    state_dict = F.to_torch(random_stack(F.LSTMSpec(3, 4, layers=2)))
    with pytest.raises(ValueError, match=message):
        nnkit.LSTM.from_torch(change(state_dict))


def cudnn_buffer(arrays):
    """torch's arrays, which are by layer and direction already, with the biases moved last."""
    names = sorted(arrays, key=lambda name: name.startswith("bias"))
    return np.concatenate([np.ravel(arrays[name]) for name in names]).reshape(-1, 24)


def ccv_case(torch, projection=24, bidirectional=False):
    spec = F.LSTMSpec(24, 24, layers=6, projection=projection, bidirectional=bidirectional)
    plain = F.LSTMSpec(24, 24, 6, None if projection == 24 else projection, bidirectional)
    peer = torch_lstm(torch, plain)
    return spec, peer, cudnn_buffer(peer.state_dict()), random_state(plain, 3)


X, LENGTHS = noise(0, 3, 5, 24), np.array([5, 2, 4])


@pytest.mark.parametrize("has_state", [True, False], ids=["forward", "without hx, cx, hy, cy"])
@pytest.mark.optimised
def test_ccv_forward(torch, has_state):
    spec, peer, buffer, state = ccv_case(torch)
    state = state if has_state else None
    assert buffer.shape == (1200, 24)
    result = F.stacked_lstm(F.unpack_cudnn(buffer, spec), X, LENGTHS, state)
    assert_close(result, run_torch(torch, peer, X, LENGTHS, state)[0])


@pytest.mark.parametrize(
    ("projection", "bidirectional", "rows"),
    [(24, False, 1200), (12, False, 744), (12, True, 1968)],
    ids=["with dropout", "with projection", "with projection, bidirectional"],
)
@pytest.mark.optimised
def test_ccv_forward_with_dropout(torch, monkeypatch, projection, bidirectional, rows):
    spec, peer, buffer, state = ccv_case(torch, projection, bidirectional)
    assert buffer.shape == (rows, 24)
    stack = F.unpack_cudnn(buffer, spec)
    assert_close(F.pack_cudnn(stack), buffer.ravel(), 0)
    at_inference = F.stacked_lstm(stack, X, LENGTHS, state, dropout=0.5)
    assert_close(at_inference, run_torch(torch, peer, X, LENGTHS, state)[0])

    # Known masks stand in for the random ones, and torch runs layer by layer between them.
    masks = noise(3, 5, *at_inference[0].shape) > 0
    draws = iter(masks)
    monkeypatch.setattr(jax.random, "bernoulli", lambda *_: next(draws))
    result = F.stacked_lstm(stack, X, LENGTHS, state, dropout=0.5, key=jax.random.key(0))
    jax.clear_caches()
    y, states, ways = X, [], spec.directions
    for index in range(6):
        layer = torch_lstm(
            torch, F.LSTMSpec(y.shape[2], 24, 1, peer.proj_size or None, bidirectional)
        )
        weights = peer.state_dict()
        layer.load_state_dict(
            {n: weights[n.replace("_l0", f"_l{index}")] for n in layer.state_dict()}
        )
        y = y * masks[index - 1] * 2 if index else y
        first = [part[index * ways : (index + 1) * ways] for part in state]
        (y, *last), _ = run_torch(torch, layer, y, LENGTHS, first)
        states.append(last)
    assert_close(result, [y, *map(np.concatenate, zip(*states, strict=True))])


@pytest.mark.parametrize(
    ("has_state", "has_d_state"),
    [(True, True), (True, False), (False, False)],
    ids=["backward", "without dhy, dcy, dhx, dcx", "without any state"],
)
@pytest.mark.optimised
def test_ccv_backward(torch, has_state, has_d_state):
    spec, peer, buffer, state = ccv_case(torch)
    d_y, d_state = noise(1, 3, 5, 24), random_state(F.LSTMSpec(24, 24, 6), 3, seed=2)
    state, d_state = state if has_state else None, d_state if has_d_state else None

    def run(buffer, x, state):
        y, last = F.stacked_lstm(F.unpack_cudnn(buffer, spec), x, LENGTHS, state)
        return y, last if has_d_state else None

    gradients = jax.jit(lambda *at: jax.vjp(run, *at)[1]((d_y, d_state)))(buffer, X, state)
    _, (d_weights, *rest) = run_torch(torch, peer, X, LENGTHS, state, d_y, d_state)
    assert_close(gradients, (cudnn_buffer(d_weights), *rest))


def test_the_buffer_is_the_one_that_jax_hands_to_cudnn():
    spec = F.LSTMSpec(5, 7, layers=2, bidirectional=True, recurrent_bias=True)
    buffer = noise(0, spec.parameter_count)
    theirs = rnn.unpack_lstm_weights(buffer, 5, 7, 2, True)
    cells = [cell for layer in F.unpack_cudnn(buffer, spec) for cell in layer]
    assert_close(cells, [[group[row] for group in theirs] for row in range(4)], 0)


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="cuDNN needs a GPU")
def test_cudnn_reads_the_buffer_the_same_way():
    spec = F.LSTMSpec(5, 7, layers=2, bidirectional=True, recurrent_bias=True)
    stack, state, x = random_stack(spec), random_state(spec, 3), noise(0, 3, 9, 5)
    lengths = np.array([9, 4, 6], np.int32)
    theirs = rnn.lstm(x, *state, F.pack_cudnn(stack), lengths, 5, 7, 2, 0.0, True)
    assert_close(F.stacked_lstm(stack, x, lengths, state), theirs)


def test_a_buffer_of_the_wrong_size_is_refused():
    with pytest.raises(ValueError, match="buffer has 10 values, expected 144"):
        F.unpack_cudnn(np.zeros(10), F.LSTMSpec(3, 4))
