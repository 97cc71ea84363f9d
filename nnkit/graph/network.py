"""The network that users hold."""

from nnkit.graph.edit.editing import Editable
from nnkit.graph.edit.tuning import Tunable
from nnkit.graph.inspect.inspection import Inspectable


class Network(Editable, Tunable, Inspectable):
    """A graph of named nodes, whose loops run as scans. `nnkit.Builder` or `nnkit.load` makes one.

    Like any NNX module it starts in training mode. Its wiring never changes: an edit returns a new
    network with its own copy of the weights.
    """
