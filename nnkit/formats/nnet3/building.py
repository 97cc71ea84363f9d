"""A network from node lines and components, whether those are of a config or of a model file."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from flax import nnx

from nnkit._core.errors import errors_at
from nnkit.formats.nnet3.components import FileComponent
from nnkit.formats.nnet3.descriptors import Descriptors
from nnkit.formats.nnet3.fields import SIZE
from nnkit.formats.nnet3.lines import Line
from nnkit.formats.nnet3.switches import check_switches
from nnkit.formats.nnet3.table import INPUTLESS
from nnkit.formats.reading import check_widths
from nnkit.graph import Draft, KaldiMetadata, Network, ops

_LINES = "input-node", "component", "component-node", "dim-range-node", "output-node"


def build_network(
    lines: Sequence[Line],
    components: Mapping[str, FileComponent],
    source: str,
    stream: nnx.RngStream,
    kaldi: KaldiMetadata,
) -> Network:
    """`source` is the file, for errors. `kaldi` has any transition model and priors."""
    draft, quadratic = Draft(), []
    descriptors = Descriptors(draft)
    with errors_at(source):
        for name, component in components.items():
            draft.add_component(name, component.layer)
        for line in lines:
            if line.kind not in _LINES:
                raise line.error(f"expected one of {', '.join(_LINES)}, found {line.kind[:40]!r}.")
            name = line.take("name")
            if line.kind == "output-node" and line.take("objective", _objective, "") == "quadratic":
                quadratic.append(name)
            with errors_at(line.source):
                _add_node(descriptors, line, name, components)
            line.finish()
        descriptors.drop_unread()
        _mark_vectors(draft)
        topology, used = draft.finish()
        check_widths(topology.widths)
        check_switches(topology)
    metadata = {name: components[name].metadata for name in used}
    kaldi = replace(kaldi, format="nnet3", components=metadata, quadratic=quadratic)
    return Network(topology, used, metadata=kaldi.into({}), rngs=stream)


def _add_node(
    descriptors: Descriptors, line: Line, name: str, components: Mapping[str, FileComponent]
) -> None:
    draft = descriptors.draft
    if line.kind == "input-node":
        draft.add(name, ops.Input(line.take("dim", SIZE.parse)), tags="feature")
    elif line.kind == "dim-range-node":
        start, size = (line.take(key, SIZE.parse) for key in ("dim-offset", "dim"))
        if start < 0 or size < 1:
            raise ValueError("dim-offset must not be negative, and dim must be positive.")
        draft.add(name, ops.Slice(start, start + size), [line.take("input-node")])
    elif line.kind == "output-node":
        source = line.take("input", lambda text: descriptors.add(text, name))
        draft.add(name, ops.Identity(), [source], "output")
    else:
        if (component := line.take("component")) not in components:
            raise ValueError(f"there is no component {component!r}.")
        ignored = components[component].metadata["type"] in INPUTLESS
        source = line.take(
            "input", lambda t: descriptors.add("Const(0, 1)" if ignored else t, name)
        )
        draft.add(name, draft.op_for(name, component), [source])


def _objective(text: str) -> str:
    if text not in ("linear", "quadratic"):
        raise ValueError("expected linear or quadratic")
    return text


def _mark_vectors(draft: Draft) -> None:
    """The i-vector, and any other input that is only read at time 0, has one for each sequence."""
    framed = {name for node in draft.nodes.values() if node.op != ops.At(0) for name in node.inputs}
    read = {name for node in draft.nodes.values() for name in node.inputs}
    vectors = (read - framed - {"input"}) | {"ivector"}
    for name, node in draft.nodes.items():
        if isinstance(node.op, ops.Input) and name in vectors:
            draft.nodes[name] = node._replace(op=ops.Input(node.op.features, per_sequence=True))
