"""Networks: graphs of named nodes that can be run, edited and drawn."""

from nnkit.graph import ops
from nnkit.graph.builder import Builder, Ref
from nnkit.graph.call import Result
from nnkit.graph.network import Network
from nnkit.graph.streams import NetworkState
from nnkit.graph.topology import Node

__all__ = ["Builder", "Network", "NetworkState", "Node", "Ref", "Result", "ops"]
