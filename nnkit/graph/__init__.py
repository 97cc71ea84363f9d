"""Networks: graphs of named nodes that can be run, edited and drawn."""

from nnkit.graph import ops
from nnkit.graph.build.builder import Builder, Ref
from nnkit.graph.metadata import KaldiMetadata
from nnkit.graph.network import Network
from nnkit.graph.run.call import Result
from nnkit.graph.run.running import CompiledNetwork
from nnkit.graph.run.streams import NetworkState
from nnkit.graph.signature import Signature
from nnkit.graph.topology import Node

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
