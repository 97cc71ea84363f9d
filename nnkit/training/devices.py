"""The devices and processes that train together, on JAX's own sharding."""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import islice
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from nnkit._core.errors import InputError
from nnkit._core.sharding import BATCH_AXIS
from nnkit.data.batching import Share

Item = TypeVar("Item")

MESSAGE_BYTES = 4096


class _SharedError(InputError):
    """One that every process already has."""


class Team:
    """The devices and processes of data-parallel training.

    Each batch's rows are split over a mesh of the devices, and each has a copy of the model.

    Args:
        devices: How many of this process's to use. Under `jax.distributed`, all are used.

    Attributes:
        process: This process's index, from 0.
        processes: How many processes there are.
        share: Which rows of a batch this process reads, as `data.Batcher` takes it.

    Raises:
        InputError: JAX has fewer devices, or the processes have different numbers of them.
    """

    def __init__(self, devices: int = 1):
        self.process, self.processes = jax.process_index(), jax.process_count()
        available = sorted(jax.devices(), key=lambda each: (each.process_index, each.id))
        if not 1 <= devices <= len(available):
            hint = " JAX_NUM_CPU_DEVICES makes more." if jax.default_backend() == "cpu" else ""
            raise InputError(f"{devices} devices were asked for; JAX has {len(available)}.{hint}")
        used = available if self.processes > 1 else available[:devices]
        if self.processes > 1 and len(used) != self.processes * jax.local_device_count():
            raise InputError("Every process needs the same number of devices.")
        self.share = Share(self.process, self.processes, len(used))
        self._mesh = Mesh(np.array(used), (BATCH_AXIS,)) if len(used) > 1 else None

    @classmethod
    def distributed(
        cls,
        coordinator: str | None = None,
        processes: int | None = None,
        process: int | None = None,
    ) -> Self:
        """Joins the other processes through `jax.distributed`. Call it before any JAX operation.

        JAX finds what is not given from Slurm, MPI or a cloud's settings.

        Args:
            coordinator: The `HOST:PORT` at which process 0 listens.
            processes: How many processes there are.
            process: This one's index, from 0.

        Returns:
            A team of every device of every process.

        Raises:
            InputError: The address is malformed, or the processes could not be joined.
        """
        if coordinator is not None and not re.fullmatch(r".+:\d{1,5}", coordinator):
            raise InputError(f"The coordinator is {coordinator!r}, expected HOST:PORT.")
        # That service would swallow SIGTERM.
        jax.config.update("jax_enable_preemption_service", False)
        try:
            # Or JAX would listen on every interface.
            jax.distributed.initialize(
                coordinator, processes, process, coordinator_bind_address=coordinator
            )
        except (ValueError, RuntimeError) as error:
            raise InputError(f"The processes could not be joined: {error}") from error
        return cls()

    @property
    def leads(self) -> bool:
        """Whether this process is the one that prints and writes files."""
        return self.process == 0

    @property
    def replicated(self) -> NamedSharding | None:
        """The sharding that puts a whole array on each device, or None if there is only one."""
        return self._mesh and NamedSharding(self._mesh, PartitionSpec())

    def context(self) -> AbstractContextManager:
        """Makes the team's mesh the current one, as `jax.set_mesh` does.

        Returns:
            A context manager, which does nothing if there is only one device.
        """
        return nullcontext() if self._mesh is None else jax.set_mesh(self._mesh)

    def split(self, batch: Any) -> Any:
        """Shards a batch's rows over the devices. Only this process's rows are read.

        Args:
            batch: A tree of arrays, whose first axis is a multiple of the number of devices.

        Returns:
            The sharded arrays, or `batch` itself if there is only one device.
        """
        return self._place(batch, PartitionSpec(BATCH_AXIS))

    def replicate(self, tree: Any) -> Any:
        """Puts a copy of some arrays on each device.

        Args:
            tree: Arrays that are the same in every process.

        Returns:
            The replicated arrays, or `tree` itself if there is only one device.
        """
        return self._place(tree, PartitionSpec())

    def local(self, tree: Any) -> Any:
        """Turns replicated arrays into ordinary ones.

        Args:
            tree: Arrays that each device has whole.

        Returns:
            Copies on this process's default device, or `tree` itself if there is only one.
        """
        if self._mesh is None:
            return tree
        return map_as_numbers(lambda leaf: jax.device_put(np.array(leaf)), tree)

    def largest(self, *numbers: int) -> list[int]:
        """Takes the maximum of some numbers over the processes, which must all call it.

        Args:
            *numbers: This process's values, which fit in 32 bits.

        Returns:
            The largest value that any process gave in each place.
        """
        if self.processes == 1:
            return list(numbers)
        return multihost_utils.process_allgather(np.array(numbers, np.int32)).max(axis=0).tolist()

    def barrier(self, fault: str = "") -> None:
        """Waits until every process has called it.

        Args:
            fault: The message of an error that this process has met, if any.

        Raises:
            InputError: There are several processes, and one gave a fault. It has the first's.
        """
        if self.processes > 1:
            own = np.frombuffer(fault.encode()[:MESSAGE_BYTES].ljust(MESSAGE_BYTES), np.uint8)
            faults = (bytes(row).strip() for row in multihost_utils.process_allgather(own))
            if first := next(filter(None, faults), None):
                raise _SharedError(first.decode(errors="replace"))

    @contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """Makes a block whose `InputError` or `OSError` in one process is raised in all.

        The others would otherwise wait for that process for ever. All must enter the block.

        Yields:
            Nothing. The block ends with a barrier.
        """
        try:
            yield
        except (InputError, OSError) as error:
            if not isinstance(error, _SharedError):
                self.barrier(str(error))
            raise
        self.barrier()

    def in_lockstep(self, items: Iterator[Item]) -> Iterator[Item]:
        """Iterates in lockstep with the other processes, sharing any error in making an item.

        Args:
            items: An iterator that is as long in every process.

        Yields:
            Each item, once every process has its own.
        """
        while True:
            with self.sharing_errors():
                taken = list(islice(items, 1))
            if not taken:
                return
            yield taken[0]

    def _place(self, tree: Any, spec: PartitionSpec) -> Any:
        if self._mesh is None:
            return tree
        sharding = NamedSharding(self._mesh, spec)

        def place(leaf: Any) -> jax.Array:
            array = np.asarray(leaf)
            return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

        return map_as_numbers(place, tree)


def is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def map_as_numbers(function: Any, tree: Any) -> Any:
    """`jax.tree.map`, with each random key as its bits."""

    def apply(leaf: Any) -> Any:
        if not is_key(leaf):
            return function(leaf)
        bits = function(jax.random.key_data(leaf))
        return jax.random.wrap_key_data(bits, impl=jax.random.key_impl(leaf))

    return jax.tree.map(apply, tree)
