"""Brings a network from an earlier release's file up to date."""

from dataclasses import replace
from typing import Any

from nnkit import layers
from nnkit.formats.nnet1.to_layers import bound_of, recurrent_tanh
from nnkit.graph.build.draft import Draft
from nnkit.layers.affine import MatrixComponent


def move_settings_to_layers(draft: Draft, metadata: dict[str, Any]) -> None:
    """Up to 0.4.0, these settings of a Kaldi model were only in its metadata. Both are changed."""
    for name, kept in metadata.get("kaldi", {}).get("components", {}).items():
        layer = draft.components.get(name)
        if kept.pop("test_mode", False) and layer is not None:
            layer.test_mode = True
        if (bound := bound_of(kept, "MaxNorm")) and isinstance(layer, MatrixComponent):
            layer.update = replace(layer.update, max_norm=bound)
        if isinstance(layer, layers.LSTM) and "DiffClip" in kept:
            bounds = bound_of(kept, "DiffClip"), bound_of(kept, "CellDiffClip")
            layer.options = replace(layer.options, diff_clip=bounds[0], cell_diff_clip=bounds[1])
        elif bound_of(kept, "DiffClip"):
            # A recurrent component's settings are kept under its affine part.
            _clip_tanh(draft, name.removesuffix(".affine"), kept)
        for key in "MaxNorm", "DiffClip", "CellDiffClip":
            kept.pop(key, None)


def _clip_tanh(draft: Draft, name: str, kept: dict[str, Any]) -> None:
    if type(old := draft.components.get(name)) is layers.Tanh:
        draft.components[name] = recurrent_tanh(old.in_features, kept)
        draft.components[name].repair = old.repair
