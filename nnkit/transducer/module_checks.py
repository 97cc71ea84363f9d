"""Runs a user's predictor and joint on made-up inputs, to check that search and loss agree."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from nnkit.graph.build.probing import NUDGE, StandIn, differs, probed
from nnkit.layers.structure import overrides
from nnkit.transducer.joint import Joint, checked_logits, has_own_call, logits_of_pairs
from nnkit.transducer.predictors import LSTMPredictor, StatelessPredictor

_BATCH, _POSITIONS = 2, 5


def check_causal(predictor: Any, tokens: int, blank: int) -> None:
    if _is_custom(predictor) and _fails(_sees_ahead, predictor, tokens, blank):
        raise ValueError(
            f"The predictor, a {type(predictor).__name__}, sees later labels, so the loss would be "
            "too low. Its output at each position may depend only on the tokens up to there."
        )


def check_searchable(model: Any, own_predict: bool) -> None:
    """`own_predict` says that the model's class has overridden `predict`."""
    predictor, joint = model.predictor, model.joint
    if _is_custom(predictor) and _fails(_steps_differ, predictor, joint.tokens, model.blank):
        raise ValueError(
            f"The predictor, a {type(predictor).__name__}, gives other outputs from step, which "
            "the searches use, than from __call__, which the loss uses. Make the two agree."
        )
    if own_predict and _fails(_predict_differs, model):
        raise ValueError(
            f"{type(model).__name__}.predict, which the loss uses, gives other outputs than the "
            "predictor's step, which the searches use. Move the change into the predictor."
        )
    projects = overrides(joint, Joint, "project_encoded", "project_predicted")
    if (has_own_call(joint) or projects) and _fails(_mixes_nodes, joint):
        raise ValueError(
            f"The joint, a {type(joint).__name__}, mixes frames or label positions, and a search "
            "gives it one of each. Move that work into the encoder or the predictor."
        )


def _is_custom(predictor: Any) -> bool:
    return type(predictor) not in (LSTMPredictor, StatelessPredictor)


def _fails(probe: Any, module: Any, *settings: int) -> bool:
    return probed(_finds_fault, module, probe, *settings)


def _finds_fault(stand_in: StandIn, probe: Any, *settings: int) -> bool:
    try:
        return stand_in.faithful and probe(stand_in, *settings)
    except Exception:
        # Either it cannot take made-up inputs, or the real call will say what is wrong.
        return False


def _tokens(seed: int, tokens: int, blank: int) -> Array:
    ids = np.random.default_rng(seed).integers(max(tokens - 1, 1), size=(_BATCH, _POSITIONS))
    ids += ids >= blank
    ids[:, 0] = blank
    return jnp.asarray(ids, jnp.int32)


def _for_inference(stand_in: StandIn, seed: int = 0) -> Any:
    module = stand_in.module(seed)
    module.eval()
    return module


def _called(stand_in: StandIn, ids: Array, seed: int = 0) -> Array:
    return _for_inference(stand_in, seed)(ids, jnp.full(_BATCH, _POSITIONS), key=None)


def _stepped(predictor: Any, ids: Array) -> Array:
    state, outputs = predictor.initial_state(_BATCH), []
    for column in ids.T:
        output, state = predictor.step(column, state)
        outputs.append(output)
    return jnp.stack(outputs, axis=1)


def _sees_ahead(stand_in: StandIn, tokens: int, blank: int) -> bool:
    ids = _tokens(0, tokens, blank)
    changed = ids.at[:, 3:].set(blank)
    runs = _called(stand_in, changed), _called(stand_in, ids), _called(stand_in, ids, 1)
    return differs(*(each[:, :3] for each in runs))


def _steps_differ(stand_in: StandIn, tokens: int, blank: int) -> bool:
    ids = _tokens(0, tokens, blank)
    stepped, whole = _stepped(_for_inference(stand_in), ids), _called(stand_in, ids)
    return stepped.shape != whole.shape or differs(stepped, whole, _called(stand_in, ids, 1))


def _predict_differs(stand_in: StandIn) -> bool:
    model = _for_inference(stand_in)
    ids = _tokens(0, model.joint.tokens, model.blank)
    stepped, whole = _stepped(model.predictor, ids), model.predict(ids[:, 1:])
    again = _for_inference(stand_in, 1).predict(ids[:, 1:])
    return stepped.shape != whole.shape or differs(stepped, whole, again)


def _mixes_nodes(stand_in: StandIn) -> bool:
    joint, rng = _for_inference(stand_in), np.random.default_rng(0)
    encoded = jnp.asarray(rng.normal(size=(_BATCH, 3, joint.encoder_features)), jnp.float32)
    predicted = jnp.asarray(rng.normal(size=(_BATCH, 4, joint.predictor_features)), jnp.float32)
    return differs(
        logits_of_pairs(joint, encoded[:, :, None], predicted[:, None]),
        checked_logits(joint, encoded, predicted),
        checked_logits(_for_inference(stand_in, 1), encoded * NUDGE, predicted),
    )
