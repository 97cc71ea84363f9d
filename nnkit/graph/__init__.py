"""Networks: graphs of named nodes that can be run, edited and drawn.

`network.py` has the API, and each folder is a stage: build, schedule, run, edit and inspect. The
names here that are not in `__all__` are for nnkit's other packages.
"""

from nnkit.graph import ops
from nnkit.graph.build.draft import Draft as Draft
from nnkit.graph.builder import Builder, Ref
from nnkit.graph.builder import Operand as Operand
from nnkit.graph.edit.precision import set_compute_dtype as set_compute_dtype
from nnkit.graph.edit.precomputing import RunningMoments as RunningMoments
from nnkit.graph.inspect.diagnosis import Traced as Traced
from nnkit.graph.metadata import KaldiMetadata
from nnkit.graph.network import Network
from nnkit.graph.run.call import Result
from nnkit.graph.run.running import CompiledNetwork
from nnkit.graph.run.streams import NetworkState
from nnkit.graph.schedule.schedule import Schedule as Schedule
from nnkit.graph.signature import Signature
from nnkit.graph.topology import Node
from nnkit.graph.topology import Topology as Topology

__all__ = [
    "Builder",
    "CompiledNetwork",
    "KaldiMetadata",
    "Network",
    "NetworkState",
    "Node",
    "Ref",
    "Result",
    "Signature",
    "ops",
]
