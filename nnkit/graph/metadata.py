"""What a network keeps beside its graph, such as the rest of what a Kaldi file said."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, Self

import jax
import numpy as np


def to_json(metadata: Mapping[str, Any]) -> str:
    """Text can be hashed, as a module's static attributes must be. Arrays become lists."""

    def plain(value: Any) -> Any:
        if not isinstance(value, np.ndarray | np.generic | jax.Array):
            raise ValueError(f"metadata has a {type(value).__name__}, which JSON cannot hold.")
        return value.tolist()

    return json.dumps(dict(metadata), default=plain)


@dataclass(frozen=True)
class KaldiMetadata:
    """The typed form of `network.metadata["kaldi"]`, which `Network.kaldi` gives.

    Attributes:
        format: The kind of file that the network was read from, if it was Kaldi's.
        components: By component, the settings that only the file needs, such as a learning rate.
        quadratic: The outputs whose objective is quadratic, and not linear.
        transition_model: That of a `.mdl` file, as JSON values.
        priors: Each pdf's share of the frames. A chain model's `.mdl` has an empty list, and a
            raw network has None.
    """

    format: Literal["nnet1", "nnet3"] | None = None
    components: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    quadratic: Sequence[str] = ()
    transition_model: Mapping[str, Any] | None = None
    priors: Sequence[float] | None = None

    @classmethod
    def of(cls, metadata: Mapping[str, Any]) -> Self:
        """Reads the Kaldi entry of a network's metadata.

        Args:
            metadata: All of the network's metadata.

        Returns:
            The entry, with defaults for whatever it lacks.
        """
        stored = metadata.get("kaldi", {})
        return cls(**{each.name: stored[each.name] for each in fields(cls) if each.name in stored})

    def into(self, metadata: Mapping[str, Any]) -> dict[str, Any]:
        """Puts these values in the Kaldi entry of a network's metadata.

        Args:
            metadata: All of the network's metadata. It is not changed.

        Returns:
            A copy with the new entry, which keeps any keys that this class does not know.
        """
        entry = {**metadata.get("kaldi", {}), **vars(self)}
        unset = [each.name for each in fields(self) if entry[each.name] is each.default]
        if not (self.format or self.components):
            unset.append("components")
        return {**metadata, "kaldi": {key: entry[key] for key in entry if key not in unset}}
