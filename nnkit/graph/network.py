"""`Network` and its whole API. The folders beside this file do the work, a stage each."""

import json
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from nnkit._core.checks import check_size
from nnkit._core.modules import copy_of, inference_copy, modules_of_type
from nnkit.graph import ops
from nnkit.graph.build.draft import Draft
from nnkit.graph.edit import factorising, precomputing, settings, weights, wiring
from nnkit.graph.edit.factorising import FactorisationReport
from nnkit.graph.edit.lstm_wiring import wire_lstm
from nnkit.graph.inspect import describing, diagnosis, drawing, queries
from nnkit.graph.inspect.diagnosis import GradientCheck, NonFinite, Traced
from nnkit.graph.inspect.table import Table
from nnkit.graph.metadata import KaldiMetadata, to_json
from nnkit.graph.run import running
from nnkit.graph.run.call import Call, Result
from nnkit.graph.run.randomness import is_random
from nnkit.graph.run.running import CompiledNetwork, Inputs
from nnkit.graph.run.streams import NetworkState
from nnkit.graph.schedule.lags import lags_for, unbounded_node
from nnkit.graph.schedule.loops import Block, find_blocks
from nnkit.graph.schedule.schedule import Schedule
from nnkit.graph.signature import Signature, signature_of
from nnkit.graph.topology import Names, Node, Topology, checked_tags, components_of
from nnkit.layers import LSTM, Affine, Tdnn
from nnkit.layers.module import Module


class Network(Module):
    """A graph of named nodes, whose loops run as scans. `nnkit.Builder` or `nnkit.load` makes one.

    Like any NNX module it starts in training mode. Its wiring never changes: an edit returns a new
    network with its own copy of the weights, and raises a `ValueError` if that network would be
    faulty. Looking up a node's name ignores case, unless two names differ only by it. In a
    pattern, `*` stands for any text, and an edit whose pattern matches nothing is an error.

    Args:
        topology: The nodes, and the width of each.
        components: Each module once, by the name that the nodes' ops give it.
        subsampling: The frame subsampling factor of a call that is not given one.
        custom_vjp: Whether loops use their fast backward pass. Turn it off for `jax.jvp` or
            second derivatives.
        metadata: JSON values to save with the network, such as its tokens.
        rngs: The stream that every random component's draws come from.

    Example:
        >>> import numpy as np
        >>> from flax import nnx
        >>> import nnkit
        >>> from nnkit.layers import Affine, Tanh
        >>> g = nnkit.Builder(rngs=nnx.Rngs(0))
        >>> y = g.layer(Affine, g.input("input", 4), out_features=3, name="output", tags="output")
        >>> net = g.build()
        >>> result = net(np.ones((2, 5, 4)), lengths=np.array([5, 2]))
        >>> result.outputs["output"].shape, result.lengths.tolist()
        ((2, 5, 3), [5, 2])
        >>> net.insert("input", "squashed", Tanh).evaluation_order()
        ['input', 'squashed', 'output']
    """

    def __init__(
        self,
        topology: Topology,
        components: Mapping[str, nnx.Module],
        *,
        subsampling: int = 1,
        custom_vjp: bool = True,
        metadata: Mapping[str, Any] | None = None,
        rngs: nnx.RngStream,
    ):
        check_size("subsampling", subsampling)
        self.topology, self.subsampling, self.custom_vjp = topology, subsampling, custom_vjp
        self.components: dict[str, Any] = nnx.data(dict(components))
        self.rngs, self.deterministic = rngs, False
        self._metadata = to_json(metadata or {})

    # Running

    def __call__(
        self,
        inputs: Inputs,
        lengths: Any = None,
        outputs: Names | None = None,
        state: NetworkState | None = None,
        subsampling: int | None = None,
        *,
        final: Any = None,
        context: tuple[int, int] | None = None,
        key: PRNGKeyArray | None = None,
    ) -> Result:
        """Computes the nodes and frames that the outputs need, and no others.

        It compiles once for each shape, and sees any change made to a module in place. In training
        mode it updates batch statistics. For many short calls, `compile` is quicker.

        Args:
            inputs: Arrays by node, or the array of the one node tagged `feature`. Each is
                `[batch, time, features]`, or `[batch, time]` integer ids that stand for one-hot
                frames. A per-sequence input has no time axis. Any node can be given, which cuts
                off those below it.
            lengths: `[batch]` valid frames; all by default. If it is `[batch, sequences]`, each
                row holds that many sequences end to end.
            outputs: The nodes to compute; by default those tagged `output`.
            state: The last result's, to go on with its streams.
            subsampling: Gives only every so many output frames; by default the network's own.
            final: `False` makes this a chunk of a stream. `True`, or a bool per row, ends the
                stream, so that it gives its remaining frames and then starts afresh.
            context: The features have this many real frames before and after each sequence, to
                use instead of padding. `lengths` and the labels do not include them.
            key: Seeds the random components in training mode, instead of the network's stream.

        Returns:
            The outputs' frames, their lengths, and the state for a next chunk.

        Raises:
            ValueError: An input is missing or has the wrong shape, `state` is of another kind of
                call, or a node that needs whole sequences is asked to stream.
        """
        call = running.prepare(
            self, inputs, lengths, outputs, state, subsampling, final=final, context=context
        )
        return running.run(self, call, key, {})

    def compile(self, *, copy_weights: bool = True) -> CompiledNetwork:
        """Fixes the network as it is now, for many calls with little overhead.

        A plain call looks through every module for changes. The result of this does so only once,
        unless its calls update statistics or a subclass has its own `__call__`. Later changes to
        the network's weights, settings or mode do not reach it: compile again, which reuses XLA's
        programs.

        In training mode it updates batch statistics of its own, and not the network's. It shares
        the network's random stream, so no two calls draw alike. Pass a `key` to draw inside a JAX
        transform, or once that stream has been donated.

        Args:
            copy_weights: If false it shares the arrays, which saves memory. JAX's arrays still
                keep their values, but it fails once the network is donated to a jitted function.

        Returns:
            A function with the arguments and the result of the network's own call. XLA compiles
            on its first call with each shape.

        Example:
            >>> import numpy as np
            >>> from flax import nnx
            >>> import nnkit
            >>> g = nnkit.Builder(rngs=nnx.Rngs(0))
            >>> x = g.input("input", 1)
            >>> total = g.sum(x, g.past("total"), name="total", tags="output")
            >>> step, state = g.build().compile(), None
            >>> for chunk in np.ones((2, 1, 3, 1)):
            ...     outputs, lengths, state = step(chunk, state=state, final=False)
            ...     print(outputs["total"].ravel())
            [1. 2. 3.]
            [4. 5. 6.]
        """
        network = copy_of(self, buffers=copy_weights)
        network.rngs = self.rngs
        return CompiledNetwork(network, type(self).__call__ is not Network.__call__)

    def loss(self, inputs: Inputs, lengths: Any = None, **options: Any) -> Float[Array, ""]:
        """Computes the nodes tagged `criterion`, and sums them over all valid frames.

        Args:
            inputs: The features and labels, as in a call.
            lengths: Valid frames per row, as in a call.
            **options: A call's other arguments, except `outputs`.

        Returns:
            The scalar sum, which is not divided by the number of frames.

        Raises:
            ValueError: No node is tagged `criterion`.
        """
        if not (criteria := self.tagged("criterion")):
            raise ValueError("No node is tagged 'criterion'.")
        result = self(inputs, lengths, criteria, **options)
        return jnp.asarray(sum(map(result.total, criteria)))

    def initial_state(self, inputs: Inputs, **options: Any) -> NetworkState:
        """Makes the state of streams at their start, for a loop that needs one to carry.

        Args:
            inputs: Those of any call in the loop. Only their shapes and types matter.
            **options: That call's other arguments.

        Returns:
            A state of zeros, with the structure of those that the calls return.
        """
        return running.initial_state(self, inputs, options)

    def context(self, outputs: Names | None = None) -> tuple[int, int]:
        """Finds Kaldi's left and right context: how often the inputs' edge frames are repeated.

        Args:
            outputs: The nodes to compute; by default those tagged `output`.

        Returns:
            The frames before each sequence, and those after it.
        """
        schedule = self._schedule(outputs)
        return schedule.left, schedule.right

    def look_ahead(
        self, outputs: Names | None = None, subsampling: int | None = None
    ) -> int | None:
        """Finds how far a stream's outputs lag behind its input.

        Args:
            outputs: The nodes to compute; by default those tagged `output`.
            subsampling: That of the calls; by default the network's own.

        Returns:
            The lag in input frames, or `None` if the outputs need whole sequences.
        """
        schedule = self._schedule(outputs, subsampling)
        return None if unbounded_node(schedule) else lags_for(schedule).look_ahead

    def set_view(self, deterministic: bool | None = None) -> None:
        """Lets `nnx.view` choose the mode.

        Args:
            deterministic: Whether the layers that an edit adds are in inference mode. `None`
                changes nothing.
        """
        if deterministic is not None:
            self.deterministic = deterministic

    # Queries

    @property
    def metadata(self) -> dict[str, Any]:
        """A copy of the JSON values that are saved with the network, such as its tokens."""
        return json.loads(self._metadata)

    @property
    def kaldi(self) -> KaldiMetadata:
        """What the network keeps of a Kaldi file, such as its transition model and priors."""
        return KaldiMetadata.of(self.metadata)

    @property
    def names(self) -> list[str]:
        """The names of the nodes, in the order in which they were added."""
        return list(self.topology.nodes)

    def signature(self, outputs: Names | None = None) -> Signature:
        """Finds the input of features and any i-vector that some outputs need.

        Args:
            outputs: The nodes to read. By default, the output named `output`, or else the first.

        Returns:
            The names of the input, the i-vector and the outputs.

        Raises:
            ValueError: There is no output, or the inputs are not one of frames and at most one
                i-vector.
        """
        names = self.topology.main_output if outputs is None else self.topology.resolve(outputs)
        return signature_of(self.topology, names)

    def node(self, name: str) -> Node:
        """Looks up a node.

        Args:
            name: The node's name.

        Returns:
            Its name as it is stored, its op, its inputs and its tags.

        Raises:
            ValueError: There is no such node. The message suggests the nearest name.
        """
        return self.topology.node(name)

    def width(self, name: str) -> int:
        """Looks up a node's dimension.

        Args:
            name: The node's name.

        Returns:
            The number of features in each of its frames.
        """
        return self.topology.widths[self.node(name).name]

    def layer(self, name: str) -> Any:
        """Looks up the component that a node applies.

        Args:
            name: The node's name.

        Returns:
            The module itself, so that a change to it changes this network.

        Raises:
            ValueError: The node has no component.
        """
        node = self.node(name)
        if node.component is None:
            raise ValueError(f"Node {node.name!r} is a {self.kind(name)}, which has no component.")
        return self.components[node.component]

    def kind(self, name: str) -> str:
        """Says what a node computes.

        Args:
            name: The node's name.

        Returns:
            The name of its layer's class or of its function, or else that of its op's class.
        """
        return queries.kind_of(self.node(name), self.components)

    def tagged(self, tag: str) -> list[str]:
        """Finds the nodes that have a tag.

        Args:
            tag: One of `feature`, `label`, `criterion`, `evaluation` and `output`.

        Returns:
            Their names, in the order in which they were added.
        """
        checked_tags(tag)
        return list(self.topology.tagged[tag])

    def find(
        self,
        pattern: str = "*",
        *,
        kind: type | str | None = None,
        where: Callable[[Node], bool] | None = None,
        below: Names | None = None,
    ) -> list[str]:
        """Finds the nodes that satisfy every condition given.

        Args:
            pattern: A name, in which `*` stands for any text.
            kind: The class of the op or of the component, or the name that `kind` gives.
            where: Any other test of a node.
            below: Only these nodes, and those that they depend on.

        Returns:
            Their names, in the order in which they were added. There may be none.
        """
        return queries.find(self.topology, self.components, pattern, kind, where, below)

    def parents(self, name: str) -> list[str]:
        """Finds the nodes that read a node, which CNTK calls its parents.

        Args:
            name: The node that they read.

        Returns:
            Their names, each once.
        """
        return list(self.topology.consumers[self.node(name).name])

    def roots(self) -> list[str]:
        """Finds the nodes at the top of the graph.

        Returns:
            The outputs, criteria and evaluations, any other node that none reads, and the last
            node of any loop that none reads.
        """
        return queries.roots(self.topology)

    def inputs_of(self, outputs: Names) -> list[str]:
        """Finds the inputs that a call needs.

        Args:
            outputs: The nodes to compute.

        Returns:
            The names of the features and labels below them.
        """
        return self.topology.inputs_of(outputs)

    def parameters_of(self, outputs: Names | None = None) -> dict[str, nnx.Param]:
        """Finds the trained weights that some nodes depend on.

        Args:
            outputs: Those nodes; by default all.

        Returns:
            The parameters themselves, each once, by a path such as `output.kernel`.
        """
        return modules_of_type(self._components_of(self.topology.below(outputs)), nnx.Param)

    def evaluation_order(self, outputs: Names | None = None) -> list[str]:
        """Lists nodes in the order in which they are computed.

        Args:
            outputs: Only the nodes that a call for these computes; by default all.

        Returns:
            Their names. A loop's nodes are together, in the order of one step.
        """
        blocks = find_blocks(self.topology.below(outputs, run=True))
        return [name for block in blocks for name in block.names]

    def loops(self) -> list[Block]:
        """Finds the recurrent loops, which do not include LSTM nodes.

        Returns:
            In evaluation order, each loop's `names`, its `direction` (1 for forwards in time and
            -1 for backwards) and its `stride` in frames.
        """
        return [block for block in find_blocks(self.topology.nodes) if block.direction]

    # Edits of the wiring

    def add(
        self,
        name: str,
        what: Any,
        /,
        inputs: Names = (),
        tags: Names = (),
        *,
        rngs: nnx.Rngs | None = None,
        **arguments: Any,
    ) -> Self:
        """Adds a node.

        Args:
            name: The new node's name.
            what: An op, the values of a vector to train, or anything that `Builder.layer` takes.
                A module is copied, unless it is one of this network's, which is then shared.
            inputs: The nodes that it reads.
            tags: Its tags.
            rngs: For a new layer's weights. By default they follow from the network's own key.
            **arguments: As for `Builder.layer`.

        Returns:
            The new network.
        """
        draft = self.draft(rngs)
        draft.add(name, wiring.op_for(draft, self.components, name, what, arguments), inputs, tags)
        return self.finished(draft)

    def add_feature(self, name: str, features: int, *, per_sequence: bool = False) -> Self:
        """Adds an input that is tagged `feature`.

        Args:
            name: The input's name.
            features: Its width.
            per_sequence: It takes one vector for each sequence, like an i-vector, and not frames.

        Returns:
            The new network.
        """
        return self.add(name, ops.Input(features, per_sequence), tags="feature")

    def insert(
        self,
        after: str,
        name: str,
        what: Any,
        /,
        *,
        before: Names | None = None,
        rngs: nnx.Rngs | None = None,
        **arguments: Any,
    ) -> Self:
        """Puts a new node between a node and its readers.

        Args:
            after: The node that the new one reads.
            name: The new node's name.
            what: What it computes, as for `add`.
            before: The readers that get the new node instead. By default all do, and it also
                takes over the tags `output`, `criterion` and `evaluation`.
            rngs: For a new layer's weights, as for `add`.
            **arguments: As for `Builder.layer`.

        Returns:
            The new network.
        """
        draft = self.draft(rngs)
        op = wiring.op_for(draft, self.components, name, what, arguments)
        wiring.insert(draft, self.topology, self.node(after), name, op, before)
        return self.finished(draft)

    def replace(
        self,
        name: str,
        what: Any,
        /,
        inputs: Names | None = None,
        *,
        rngs: nnx.Rngs | None = None,
        **arguments: Any,
    ) -> Self:
        """Changes what a node computes. It keeps its readers and its tags.

        Args:
            name: The node, which may be an input, a parameter or a criterion.
            what: What it is to compute, as for `add`.
            inputs: The nodes that it reads. By default it keeps its own, unless it now takes none.
            rngs: For a new layer's weights, as for `add`.
            **arguments: As for `Builder.layer`.

        Returns:
            The new network.
        """
        old, draft = self.node(name), self.draft(rngs)
        op = wiring.op_for(draft, self.components, old.name, what, arguments)
        wiring.replace(draft, old, op, inputs)
        return self.finished(draft)

    def connect(self, name: str, inputs: Names) -> Self:
        """Gives a node other inputs.

        Args:
            name: The node.
            inputs: The nodes that it is to read, in order.

        Returns:
            The new network.
        """
        return self.replace(name, self.node(name).op, inputs)

    def copy_inputs(self, source: str, target: str) -> Self:
        """Makes a node read what another reads.

        Args:
            source: The node whose inputs are copied.
            target: The node that gets them.

        Returns:
            The new network.
        """
        return self.connect(target, self.node(source).inputs)

    def delete(self, names: Names) -> Self:
        """Removes nodes. A removed node's one input gets its readers and its `output` tag.

        Args:
            names: The nodes to remove.

        Returns:
            The new network.

        Raises:
            ValueError: One that is still read has no single input to take its place.
        """
        return self._edited(wiring.delete, self.topology, self.topology.resolve(names))

    def prune(self, roots: Names | None = None) -> Self:
        """Keeps only some nodes and what they depend on.

        Args:
            roots: Those nodes; by default the outputs, criteria and evaluations.

        Returns:
            The new network.
        """
        return self._edited(wiring.prune, self.topology, roots)

    def rename(self, old: str, new: str) -> Self:
        """Renames a node, and its component if that has the same name.

        Args:
            old: The node's name.
            new: A name that no other node has.

        Returns:
            The new network.
        """
        return self._edited(wiring.rename, self.node(old), new)

    def retag(self, name: str, add: Names = (), remove: Names = ()) -> Self:
        """Changes a node's tags.

        Args:
            name: The node.
            add: The tags to give it.
            remove: The tags to take from it first.

        Returns:
            The new network.
        """
        return self._edited(Draft.retag, self.node(name).name, add, remove)

    def copy_node(
        self, name: str, new_name: str, *, source: "Network | None" = None, share: bool = False
    ) -> Self:
        """Copies one node, which then reads this network's nodes of its inputs' names.

        Args:
            name: The node to copy. Of its tags, the copy gets only `feature` and `label`.
            new_name: The copy's name.
            source: The network that has the node; by default this one.
            share: Within one network, use the same component rather than a copy.

        Returns:
            The new network.
        """
        node = (source or self).node(name)
        return self._copied(source, [node], {node.name: new_name}, share)

    def copy_subtree(
        self,
        root: str,
        prefix: str,
        *,
        source: "Network | None" = None,
        inputs: Mapping[str, str] | None = None,
        share: bool = False,
    ) -> Self:
        """Copies a node and all that it depends on.

        Args:
            root: The node to copy. Of their tags, the copies get only `feature` and `label`.
            prefix: Goes before each copy's name.
            source: The network that has the nodes; by default this one.
            inputs: Nodes not to copy, and the nodes here that take their places. By default an
                input is replaced by the node of its name, if there is one.
            share: Within one network, use the same components rather than copies.

        Returns:
            The new network.
        """
        found = wiring.subtree((source or self).topology, root, prefix, self.topology, inputs or {})
        return self._copied(source, *found, share)

    def expand_lstm(self, pattern: str = "*") -> Self:
        """Rewires `nnkit.LSTM` nodes from primitive ones, with the same results.

        Args:
            pattern: The nodes to rewire.

        Returns:
            The new network.

        Raises:
            ValueError: No LSTM matches, or one has layer normalisation.
        """
        return self._edited(wire_lstm, self._matched(pattern, "LSTM", kind=LSTM))

    # Edits of weights and settings. Each goes to a node's component, wherever else that is used.

    def with_metadata(self, **values: Any) -> Self:
        """Adds to the metadata.

        Args:
            **values: JSON values or arrays, which replace any of the same names.

        Returns:
            The new network.
        """
        return self.finished(self.draft(), metadata=self.metadata | values)

    def set_learning_rate_multiplier(self, multiplier: float, below: Names | None = None) -> Self:
        """Sets the `learning_rate_factor` of components that have parameters.

        `nnkit.optim.kaldi_sgd` applies it, and `nnkit.optim.with_update_options` makes any other
        optimiser do so.

        Args:
            multiplier: The factor. At 0 a parameter gets no gradient at all.
            below: Only these nodes, and those that they depend on; by default all.

        Returns:
            The new network.
        """
        nodes = self.topology.below(below)
        return self._edited(settings.set_learning_rate_factor, nodes, multiplier)

    def set_dropout(self, rate: float, pattern: str = "*", *, below: Names | None = None) -> Self:
        """Sets the rate of Kaldi's, nnkit's and Flax's dropout, and that between an LSTM's layers.

        Args:
            rate: The share of values to drop, from 0 to below 1. `layers.Dropout` also takes 1.
            pattern: The nodes to change.
            below: Only these nodes, and those that they depend on.

        Returns:
            The new network.
        """
        nodes = self._matched(pattern, below=below)
        return self._edited(settings.set_dropout, nodes, pattern, rate)

    def set_batch_norm(
        self,
        time_constant: float | None = None,
        blend_time_constant: float | None = None,
        pattern: str = "*",
        *,
        below: Names | None = None,
    ) -> Self:
        """Sets the time constants of `layers.BatchNorm` components.

        Args:
            time_constant: That of the running statistics; `None` leaves it as it is.
            blend_time_constant: That with which training blends them with the batch's own;
                `None` leaves it as it is.
            pattern: The nodes to change.
            below: Only these nodes, and those that they depend on.

        Returns:
            The new network.
        """
        nodes, constants = self._matched(pattern, below=below), (time_constant, blend_time_constant)
        return self._edited(settings.set_batch_norm, nodes, pattern, *constants)

    def reinitialise(
        self, pattern: str = "*", *, rngs: nnx.Rngs, initializer: Callable | None = None
    ) -> Self:
        """Draws parameters anew, as each layer's constructor does by default.

        Args:
            pattern: The nodes whose parameters are drawn.
            rngs: The source of the draws.
            initializer: Draws each instead, from `(key, shape, dtype)`. A user's module needs it.

        Returns:
            The new network.
        """

        def is_trained(node: Node) -> bool:
            return bool(modules_of_type(self._components_of([node.name]), nnx.Param))

        nodes = self._matched(pattern, "node with parameters", where=is_trained)
        return self._edited(weights.reinitialise, nodes, rngs, initializer)

    def reload_parameters(self, source: "Network", pattern: str = "*") -> Self:
        """Takes the weights and statistics of another network's components of the same names.

        The wiring, the settings and the training rules' state stay as they are.

        Args:
            source: The network to take them from.
            pattern: The nodes here whose components get them.

        Returns:
            The new network.

        Raises:
            ValueError: An array is in only one of the networks, or their shapes differ.
        """
        if not isinstance(source, Network):
            raise ValueError(f"source is {source!r}, expected a network, as nnkit.load gives.")
        nodes = self._matched(pattern)
        return self._edited(weights.reload, nodes, source.topology, source.components)

    def precompute(self, batches: Iterable[tuple[Inputs, Any]], *, again: bool = True) -> Self:
        """Sets the mean and inverse deviation nodes from a data set, in inference mode.

        Args:
            batches: Pairs of a call's `inputs` and `lengths`. One pass is enough unless one such
                node is below another, and then this cannot be an iterator.
            again: If false, leave the nodes that have been set before.

        Returns:
            The new network.

        Raises:
            ValueError: A node's input has no frames, or values that are not finite.
        """
        network = self.finished(self.draft())
        for sources in precomputing.passes(self.topology, batches, again):
            network = network._edited(
                precomputing.estimate, sources, inference_copy(network), batches
            )
        return network

    def factorise(
        self,
        pattern: str = "*",
        *,
        energy: float | None = None,
        rank: int | None = None,
        align: int = 1,
    ) -> tuple[Self, FactorisationReport]:
        """Splits each matching affine or `Tdnn` node in two by SVD, where that saves parameters.

        A matching LSTM is first rewired by `expand_lstm`. Give one of `energy` and `rank`.

        Args:
            pattern: The nodes to split.
            energy: The share of the squared singular values to keep, above 0 and at most 1.
            rank: The number of singular values to keep.
            align: The rank is rounded up to a multiple of this.

        Returns:
            The new network, and a report of every trained matrix that matched, split or not.
        """
        factorising.check_truncation(energy, rank, align)
        draft, nodes = self.draft(), self.find(pattern)
        kinds = Affine | Tdnn | LSTM
        if not any(isinstance(each, kinds) for each in self._components_of(nodes).values()):
            raise queries.no_match(self.topology, pattern, "affine or LSTM node")
        report = factorising.factorise(draft, nodes, energy, rank, align)
        return self.finished(draft if report.saved else self.draft()), report

    def draft(self, rngs: nnx.Rngs | None = None) -> Draft:
        """Copies the nodes and components into a form that can be changed in place.

        Every edit starts with this and ends with `finished`. `nnkit.Builder(net)` does the same
        with expressions.

        Args:
            rngs: For new layers' weights. By default they follow from the network's own key.

        Returns:
            The copy, whose `nodes` and `components` are dicts by name.
        """
        if rngs is None:
            # From the wiring too, so that one edit after another does not draw the same weights.
            checksum = zlib.crc32("\n".join(self.topology.nodes).encode())
            rngs = nnx.Rngs(jax.random.fold_in(self.rngs.key[...], np.uint32(checksum)))
        return Draft(self.topology.nodes.values(), copy_of(self.components), rngs)

    def finished(self, draft: Draft, **changes: Any) -> Self:
        """Checks a draft, and makes a network of it with this one's settings.

        Args:
            draft: What `draft` gave, after any changes. Its new layers take this network's mode.
            **changes: Arguments of `Network` that are to differ, such as `metadata`.

        Returns:
            The new network.
        """
        options = {"subsampling": self.subsampling, "custom_vjp": self.custom_vjp}
        options |= {"metadata": self.metadata, "rngs": copy_of(self.rngs)}
        network = type(self)(*draft.finish(), **options | changes)
        network.deterministic = self.deterministic
        if self.deterministic:
            for name in network.components.keys() - draft.inherited():
                network.components[name].eval()
        return network

    # Inspection. None of it changes the network, its statistics or its random stream.

    def summary(self) -> Table:
        """Lists each node's kind, inputs, width, parameters, loop and tags.

        Returns:
            A table in evaluation order, which prints as text and shows as HTML in a notebook.
        """
        return describing.summary(self.topology, self.components)

    def draw(self) -> drawing.Drawing:
        """Draws the graph, with loops as clusters and delays as labels on edges.

        Returns:
            A picture that shows in a notebook. Its `save(path)` writes SVG, PNG, PDF or DOT.
        """
        return drawing.draw(self.topology, self.components)

    def dump(self, pattern: str = "*", *, values: bool = False) -> str:
        """Describes nodes: their settings, and the moments of their weights and statistics.

        Args:
            pattern: The nodes to describe.
            values: Whether to list every value of those arrays too.

        Returns:
            The text, with a few lines for each node.
        """
        return "\n".join(
            describing.dump(self.node(name), self.width(name), self.components, values)
            for name in self._matched(pattern)
        )

    def trace(
        self, pattern: str, inputs: Inputs, lengths: Any = None, **options: Any
    ) -> dict[str, Traced]:
        """Records the values that nodes have during a call, inside loops too.

        Args:
            pattern: The nodes to record. Those that the outputs do not need are left out.
            inputs: As in a call.
            lengths: As in a call.
            **options: A call's other arguments. By default the `outputs` are all the roots that
                the inputs allow, and the `key` is the one that the next call would draw.

        Returns:
            By node, the `values` of the frames that were computed, their `times`, and which of
            them are `valid`.
        """
        call = self._inspected(inputs, lengths, **options)
        names = tuple(name for name in self._matched(pattern) if name in call.plan.schedule.nodes)
        if not names:
            raise ValueError(f"The outputs need no node that matches {pattern!r}.")
        return diagnosis.trace(call, names)

    def first_nan(
        self, inputs: Inputs, lengths: Any = None, *, infinite: bool = False, **options: Any
    ) -> NonFinite | None:
        """Finds where a NaN first appears on a frame that the outputs use.

        Args:
            inputs: As in a call.
            lengths: As in a call.
            infinite: Whether an infinite value counts too.
            **options: A call's other arguments, as for `trace`.

        Returns:
            The `node`, `row`, `time` and `value`, or `None` if there is no such value.
        """
        return diagnosis.first_non_finite(self._inspected(inputs, lengths, **options), infinite)

    def profile(self, inputs: Inputs, lengths: Any = None, **options: Any) -> Table:
        """Measures each node's forward time and memory, when it is compiled and run on its own.

        Args:
            inputs: Whole sequences, as in a call.
            lengths: As in a call.
            **options: A call's other arguments, as for `trace`, but not `state` or `final`.

        Returns:
            A table of milliseconds and bytes by node. A loop is timed as one.
        """
        return diagnosis.profile(self._inspected(inputs, lengths, **options))

    def check_gradients(
        self,
        inputs: Inputs,
        lengths: Any = None,
        *,
        step: float = 1e-6,
        tolerance: float = 1e-4,
        seed: int = 0,
        **options: Any,
    ) -> GradientCheck:
        """Compares gradients with central differences, in float64.

        The loss is a random mix of the outputs. A layer that changes derivatives on purpose, or a
        `dtype` below float64, fails the check for all that is below it.

        Args:
            inputs: As in a call.
            lengths: As in a call.
            step: How far each array is moved either way, along a random unit vector.
            tolerance: The largest relative error that passes.
            seed: For the mix and the directions.
            **options: A call's other arguments, as for `trace`.

        Returns:
            The `errors` of each parameter and input. It is true if all of them pass.
        """
        with jax.enable_x64():
            call = self._inspected(inputs, lengths, **options)
            return GradientCheck(diagnosis.gradient_errors(call, step, seed), tolerance)

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()

    def _schedule(self, outputs: Names | None, subsampling: int | None = None) -> Schedule:
        return running.schedule_of(self, outputs, (), subsampling, None)

    def _components_of(self, names: Iterable[str]) -> dict[str, Any]:
        return components_of(map(self.node, names), self.components)

    def _matched(self, pattern: str, what: str = "node", **conditions: Any) -> list[str]:
        if found := self.find(pattern, **conditions):
            return found
        raise queries.no_match(self.topology, pattern, what)

    def _edited(self, edit: Callable[..., None], *arguments: Any) -> Self:
        edit(draft := self.draft(), *arguments)
        return self.finished(draft)

    def _copied(
        self, source: "Network | None", nodes: list[Node], names: Mapping[str, str], share: bool
    ) -> Self:
        if share and source not in (None, self):
            raise ValueError("Two networks cannot share a component; leave out share.")
        copies = {} if share else copy_of(components_of(nodes, (source or self).components))
        return self._edited(wiring.add_copies, nodes, names, copies)

    def _inspected(
        self, inputs: Inputs, lengths: Any, outputs: Names | None = None, **options: Any
    ) -> Call:
        inputs, key = running.by_name(self.topology, inputs), options.pop("key", None)
        outputs = queries.computable_roots(self.topology, inputs) if outputs is None else outputs
        call = running.prepare(self, inputs, lengths, outputs, **options)
        if not any(map(is_random, call.components.values())):
            return call
        return call.with_key(copy_of(self.rngs)() if key is None else key)
