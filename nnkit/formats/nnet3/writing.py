"""Writing a raw nnet3 network or a `.mdl` file."""

from collections.abc import Mapping
from itertools import chain, repeat
from typing import Any

from nnkit import layers as L
from nnkit.formats.nnet3.components import type_of, values_of
from nnkit.formats.nnet3.fields import write_fields
from nnkit.formats.nnet3.lowering import lower
from nnkit.formats.nnet3.node_lines import NodeLines
from nnkit.formats.nnet3.table import TYPES
from nnkit.formats.nnet3.transitions import pdf_count, write_transitions
from nnkit.graph import Network, Schedule
from nnkit.tables import TokenWriter


def write_nnet3(network: Network, writer: TokenWriter, *, raw: bool = False) -> None:
    """Writes a network as an nnet3 model, with only the nodes that its outputs need.

    `nnkit.formats.save_kaldi` also opens the file, and writes those that belong beside it.

    Args:
        network: The network to write. It needs a node that is tagged `output`.
        writer: The file, as `nnkit.tables.open_output` gives it.
        raw: Whether to leave out any transition model and priors, which make the file a `.mdl`.

    Raises:
        ValueError: nnet3 cannot express some nodes, which the message names, or the output's width
            is not the number of pdfs or of priors.
    """
    topology, components = lower(network)
    kaldi, output = network.kaldi, topology.main_output
    transitions, priors = None if raw else kaldi.transition_model, list(kaldi.priors or ())
    width = topology.widths[output[0]]
    if transitions and {pdf_count(transitions), len(priors) or width} != {width}:
        raise ValueError(
            f"{output[0]!r} has width {width}, but the transition model has "
            f"{pdf_count(transitions)} pdfs, and there are {len(priors)} priors. Write it as raw."
        )
    config = NodeLines(topology, components, kaldi.quadratic)
    if transitions:
        write_transitions(writer, transitions)
    writer.token("<Nnet3>")
    writer.text("\n".join(["", *config.lines, "", ""]))
    writer.token("<NumComponents>")
    writer.integer(len(config.components))
    for name, component in config.components.items():
        writer.newline()
        writer.token("<ComponentName>")
        writer.token(name)
        _write_component(writer, *component)
    writer.newline()
    writer.token("</Nnet3>")
    if transitions:
        schedule = Schedule(topology, output, frozenset(), 1)
        for token, frames in (("<LeftContext>", schedule.left), ("<RightContext>", schedule.right)):
            writer.token(token)
            writer.integer(frames)
        writer.token("<Priors>")
        writer.vector(priors)


def _write_component(writer: TokenWriter, layer: Any, metadata: Mapping[str, Any]) -> None:
    type_name = type_of(layer, metadata)
    assert type_name is not None
    writer.token(f"<{type_name}>")
    write_fields(writer, TYPES[type_name].fields, values_of(type_name, layer, metadata))
    if isinstance(layer, L.Composite):
        stored = chain(metadata.get("components", ()), repeat({}))
        for part in zip(layer.components, stored, strict=False):
            _write_component(writer, *part)
    writer.token(f"</{type_name}>")
