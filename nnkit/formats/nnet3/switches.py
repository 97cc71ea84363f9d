"""A `Switch` is defined where all its inputs are, but in Kaldi wherever the chosen one is."""

from nnkit.graph import Schedule, Topology, ops
from nnkit.graph.schedule.loops import edges


def check_switches(topology: Topology) -> None:
    """Refuses a network in which an optional read could tell the two apart."""
    if not any(isinstance(node.op, ops.Switch) for node in topology.nodes.values()):
        return
    for output in topology.tagged["output"]:
        schedule, ragged = Schedule(topology, (output,), frozenset(), 1), dict[str, str]()
        for block in schedule.blocks:
            for name in block.defining_order:
                node = schedule.nodes[name]
                extents = {
                    schedule.extents[each].key for each in node.inputs if each in schedule.extents
                }
                if isinstance(node.op, ops.Switch) and len(extents) > 1:
                    ragged[name] = name
                for source, _, _, read in edges(node):
                    if read.required and source in ragged:
                        ragged[name] = ragged[source]
        for name, node in schedule.nodes.items():
            for source, _, _, read in edges(node):
                if source in ragged and not all(map(read.needs, read.shifts)):
                    raise ValueError(
                        f"{name!r} asks where the Switch {ragged[source]!r} is defined, on which "
                        "nnkit and Kaldi differ. Put IfDefined or Failover right around the Switch."
                    )
