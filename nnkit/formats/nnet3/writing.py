"""Writing a raw nnet3 network or a `.mdl` file."""

from itertools import chain, repeat
from typing import Any

from nnkit import layers as L
from nnkit.formats.nnet3.components import describe_component, type_of
from nnkit.formats.nnet3.fields import write_fields
from nnkit.formats.nnet3.lowering import lower
from nnkit.formats.nnet3.node_lines import NodeLines
from nnkit.formats.nnet3.table import INPUTLESS, KINDS
from nnkit.formats.nnet3.transitions import pdf_count, write_transitions
from nnkit.graph import Network
from nnkit.graph.schedule.schedule import Schedule
from nnkit.tables import TokenWriter


def write_nnet3(network: Network, writer: TokenWriter, *, raw: bool = False) -> None:
    """Writes what the outputs need, as a `.mdl` if there is a transition model and not `raw`.

    Raises:
        ValueError: Names the nodes that nnet3 cannot express.
    """
    topology, layers, kept = lower(network)
    kaldi, output = network.metadata.get("kaldi", {}), topology.main_output
    transitions, priors = None if raw else kaldi.get("transition_model"), kaldi.get("priors", [])
    width = topology.widths[output[0]]
    if transitions and {pdf_count(transitions), len(priors) or width} != {width}:
        raise ValueError(
            f"{output[0]!r} has width {width}, but the transition model has "
            f"{pdf_count(transitions)} pdfs, and there are {len(priors)} priors. Write it as raw."
        )
    inputless = {
        name for name, each in layers.items() if type_of(each, kept.get(name, {})) in INPUTLESS
    }
    config = NodeLines(topology, layers, inputless, kaldi.get("quadratic", ()))
    if transitions:
        write_transitions(writer, transitions)
    writer.token("<Nnet3>")
    writer.text("\n".join(["", *config.lines, "", ""]))
    writer.token("<NumComponents>")
    writer.integer(len(config.components))
    for name, (stored, layer) in config.components.items():
        writer.newline()
        writer.token("<ComponentName>")
        writer.token(name)
        _write_component(writer, layer, kept.get(stored or "", {}))
    writer.newline()
    writer.token("</Nnet3>")
    if transitions:
        schedule = Schedule(topology, output, frozenset(), 1)
        for token, frames in (("<LeftContext>", schedule.left), ("<RightContext>", schedule.right)):
            writer.token(token)
            writer.integer(frames)
        writer.token("<Priors>")
        writer.vector(priors)


def _write_component(writer: TokenWriter, layer: Any, kept: dict[str, Any]) -> None:
    type_name = type_of(layer, kept)
    assert type_name is not None
    values, children = describe_component(type_name, layer, kept), []
    if isinstance(layer, L.Composite):
        children = list(layer.components)
        values |= {"children": len(children), "max_rows": layer.max_rows or 0}
    writer.token(f"<{type_name}>")
    write_fields(writer, KINDS[type_name].fields, values)
    for child, own in zip(children, chain(kept.get("components", ()), repeat({})), strict=False):
        _write_component(writer, child, own)
    writer.token(f"</{type_name}>")
