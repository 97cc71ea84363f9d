"""The equations in NumPy, one sequence and one frame at a time, sharing no code with nnkit."""

import jax
import numpy as np
from scipy.special import expit

from nnkit import LSTMState
from nnkit.functional import init_lstm


def random_stack(spec, seed=0, dtype=np.float32):
    """Every weight is random, layer norm's included."""
    rng = np.random.default_rng(seed)
    shapes = jax.eval_shape(lambda: init_lstm(jax.random.key(0), spec))
    return jax.tree.map(lambda leaf: rng.uniform(-0.6, 0.6, leaf.shape).astype(dtype), shapes)


def random_state(spec, batch, seed=1, dtype=np.float32):
    rng = np.random.default_rng(seed)
    widths = spec.state_features, spec.hidden_features
    return LSTMState(*(rng.normal(size=(spec.cells, batch, n)).astype(dtype) for n in widths))


def cell(w, x, h, c, clip=np.inf, zoneout=0.0, nudge=lambda name: 0):
    """Returns the new state and the activations. `nudge(name)` is added before each of those."""
    size = len(c)
    products = (w.input_kernel @ x + w.recurrent_kernel @ h).reshape(4, size)
    biases = [bias for bias in (w.bias, w.recurrent_bias) if bias is not None]
    bias = sum(biases, np.zeros(4 * size)).reshape(4, size)
    peep = np.zeros((3, size)) if w.peepholes is None else w.peepholes

    def norm(value, row):
        if w.norm_scales is None:
            return value
        return w.norm_scales[row] * (value - value.mean()) / np.sqrt(value.var() + 1e-5)

    i = expit(norm(products[0] + peep[0] * c, 0) + bias[0] + nudge("input_gate"))
    f = expit(norm(products[1] + peep[1] * c, 1) + bias[1] + nudge("forget_gate"))
    g = np.tanh(norm(products[2], 2) + bias[2] + nudge("candidate"))
    new_c = np.clip(f * c + i * g, -clip, clip) + nudge("cell")
    o = expit(norm(products[3] + peep[2] * new_c, 3) + bias[3] + nudge("output_gate"))
    offset = 0 if w.norm_offset is None else w.norm_offset
    squashed = np.tanh(norm(new_c, 4) + offset + nudge("cell_tanh"))
    m = o * squashed + nudge("hidden")
    r = (m if w.projection is None else w.projection @ m) + nudge("output")
    seen = {"input_gate": i, "forget_gate": f, "candidate": g, "output_gate": o}
    seen |= {"cell": new_c, "cell_tanh": squashed, "hidden": m, "output": r}
    return zoneout * h + (1 - zoneout) * r, zoneout * c + (1 - zoneout) * new_c, seen


def run(stack, x, lengths, state, merge="concat", **options):
    stack, x, (h, c) = jax.tree.map(lambda a: np.array(a, np.float64), (stack, x, state))
    row = 0
    for layer in stack:
        outputs = []
        for direction, w in enumerate(layer):
            y = np.zeros((*x.shape[:2], h.shape[2]))
            for b, length in enumerate(lengths):
                for t in reversed(range(length)) if direction else range(length):
                    h[row, b], c[row, b], _ = cell(w, x[b, t], h[row, b], c[row, b], **options)
                    y[b, t] = h[row, b]
            outputs.append(y)
            row += 1
        x = np.concatenate(outputs, axis=-1) if merge == "concat" else sum(outputs)
    return x, LSTMState(h, c)
