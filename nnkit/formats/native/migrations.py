"""Brings a network from an earlier release's file up to date."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from nnkit import layers
from nnkit.formats.nnet1.to_layers import bound_of, recurrent_tanh
from nnkit.graph import Draft, KaldiMetadata
from nnkit.layers.affine import MatrixComponent

_MOVED = "test_mode", "MaxNorm", "DiffClip", "CellDiffClip"


def move_settings_to_layers(draft: Draft, metadata: dict[str, Any]) -> dict[str, Any]:
    """Up to 0.4.0, `_MOVED` were only in a Kaldi model's metadata. Returns it without them."""
    kaldi, rest = KaldiMetadata.of(metadata), {}
    for name, settings in kaldi.components.items():
        _apply(draft, name, settings)
        rest[name] = {key: value for key, value in settings.items() if key not in _MOVED}
    return metadata if rest == kaldi.components else replace(kaldi, components=rest).into(metadata)


def _apply(draft: Draft, name: str, settings: Mapping[str, Any]) -> None:
    layer = draft.components.get(name)
    if settings.get("test_mode") and layer is not None:
        layer.test_mode = True
    if (bound := bound_of(settings, "MaxNorm")) and isinstance(layer, MatrixComponent):
        layer.update = replace(layer.update, max_norm=bound)
    if isinstance(layer, layers.LSTM) and "DiffClip" in settings:
        bounds = bound_of(settings, "DiffClip"), bound_of(settings, "CellDiffClip")
        layer.options = replace(layer.options, diff_clip=bounds[0], cell_diff_clip=bounds[1])
    elif bound_of(settings, "DiffClip"):
        # A recurrent component's settings are stored under its affine part.
        tanh = name.removesuffix(".affine")
        if type(old := draft.components.get(tanh)) is layers.Tanh:
            draft.components[tanh] = recurrent_tanh(old.in_features, settings)
            draft.components[tanh].repair = old.repair
