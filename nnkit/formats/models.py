"""Loads a model with the reader for its kind of file, and saves one in the format asked for.

A recogniser's code is imported only when a file needs it.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from nnkit._core.errors import InputError, errors_at
from nnkit.formats.file_kinds import KALDI_MODEL, NNKIT_MODEL, refuse_other_kinds
from nnkit.formats.kaldi_file import read_kaldi, save_kaldi
from nnkit.formats.native.container import CTC, TRANSDUCER, Container, read_container
from nnkit.formats.native.network_file import network_from, save_network
from nnkit.graph import KaldiMetadata, Network
from nnkit.layers.structure import overrides

Custom = Mapping[str, Any] | None
"""A user's own components, by name. With None they are left out, so the network may not run."""

_KALDI_SUFFIXES = ".raw", ".mdl", ".nnet"


def load(path: str | Path, *, custom: Mapping[str, Any] | None = None) -> Network:
    """Reads a network from one of nnkit's model files, or from Kaldi's nnet3 or nnet1.

    The file's contents say which it is, whatever its name. No code in the file is run.

    Args:
        path: The model file. Kaldi's may be binary or text, raw or a `.mdl`.
        custom: By name, a function, or a module of the same structure, for each of the network's
            components that is your own. A module is copied, and the copy gets the file's weights.

    Returns:
        The network, in inference mode. Any transition model and priors are in its `kaldi`.

    Raises:
        InputError: The file is missing, damaged, unsupported or from a newer nnkit; it holds a
            transducer, which `load_recogniser` reads; or `custom` does not match its components.

    Example:
        >>> from pathlib import Path
        >>> import numpy as np
        >>> import nnkit
        >>> _ = Path("final.nnet").write_text("<Nnet> <Rescale> 2 2 [ 2 3 ] </Nnet>")
        >>> network = nnkit.load("final.nnet")
        >>> network(np.ones((1, 1, 2), np.float32)).outputs["output"].tolist()
        [[[2.0, 3.0]]]
    """
    return read_model(Path(path), custom or {})


def save(network: Network, path: str | Path) -> None:
    """Writes a network's graph, settings, weights and state to one of nnkit's model files.

    Components of your own keep their weights, but not their code: pass them to `load` as `custom`.

    Args:
        network: The network to write.
        path: The file, which is in safetensors format. It is replaced atomically.

    Raises:
        InputError: The file cannot be written.
        ValueError: It is not a `Network`, or has a `__call__` or an op of your own.

    Example:
        >>> import nnkit
        >>> g = nnkit.Builder()
        >>> _ = g.layer(nnkit.layers.Affine, g.input("x", 3), out_features=2, name="y")
        >>> nnkit.save(g.build(), "model.safetensors")
        >>> nnkit.load("model.safetensors").layer("y").kernel.shape
        (2, 3)
    """
    if not isinstance(network, Network):
        raise ValueError(
            f"network is a {type(network).__name__}, expected an nnkit.Network. "
            "nnkit.formats.save_recogniser saves a recogniser, a transducer's too."
        )
    if overrides(network, Network, "__call__"):
        raise ValueError(
            f"A model file cannot hold the __call__ of a {type(network).__name__}. Make that work "
            "a node of a plain Network, or checkpoint the model with Orbax."
        )
    save_network(network, Path(path))


def read_model(name: str | Path, custom: Custom, *, allow_commands: bool = False) -> Network:
    """As `load`, but a string may be anything that `tables.open_input` takes, if it is Kaldi's."""
    if isinstance(model := _read(name, custom, allow_commands), Container):
        raise InputError(
            f"{name}: holds a transducer, which is not one network. `nnkit decode` and "
            "nnkit.formats.load_recogniser read it."
        )
    return model


def read_trainable(path: Path) -> Any:
    """A network, or the recogniser in a transducer's file."""
    model = _read(path, {}, False)
    return _transducer(model, {}) if isinstance(model, Container) else model


class Outline(NamedTuple):
    """A network or a transducer's encoder, and the rest of a transducer in words."""

    network: Network
    rest: str = ""

    def __str__(self) -> str:
        network, kaldi = self.network, self.network.kaldi
        lines = [str(network.summary()), self.rest]
        if kaldi != KaldiMetadata() and (main := network.topology.main_output):
            left, right = network.context(main)
            lines.append(
                f"context {left} left, {right} right; {len(kaldi.priors or ())} priors; "
                f"{'no' if kaldi.transition_model is None else 'a'} transition model"
            )
        return "\n".join(filter(None, lines))


def read_outline(name: str, *, allow_commands: bool = False) -> Outline:
    """Reads any model to show it, which needs none of a user's own components."""
    if not isinstance(model := _read(name, None, allow_commands), Container):
        return Outline(model)
    from nnkit.recognition.architecture import Architecture

    transducer = _transducer(model, None).model
    return Outline(transducer.encoder, str(Architecture.of(transducer)))


def write_model(network: Network, path: Path, to: str | None = None, *, raw: bool = False) -> None:
    """`to` is `nnkit`, `kaldi` or `kaldi-text`. By default it is Kaldi's if the name is."""
    piped = str(path) == "-"
    to = to or ("kaldi" if piped or path.suffix in _KALDI_SUFFIXES else "nnkit")
    if to != "nnkit":
        with errors_at(path):
            save_kaldi(network, "-" if piped else path, to == "kaldi", raw=raw)
    elif piped:
        raise InputError("nnkit's format cannot go to standard output; name a file.")
    else:
        save(network, path)


def _read_nnkit(name: str | Path, custom: Custom, allow_commands: bool) -> Network | Container:
    container = read_container(Path(name))
    if container.kind == CTC:
        from nnkit.formats.native.recogniser_file import recogniser_from

        return recogniser_from(container).as_network()
    return container if container.kind == TRANSDUCER else network_from(container, custom)


def _transducer(container: Container, custom: Custom) -> Any:
    from nnkit.formats.native.transducer_file import transducer_from

    return transducer_from(container, custom)


_READERS: dict[str, Callable[[str | Path, Custom, bool], Network | Container]] = {
    NNKIT_MODEL: _read_nnkit,
    KALDI_MODEL: lambda name, _, allow_commands: read_kaldi(name, allow_commands),
}


def _read(name: str | Path, custom: Custom, allow_commands: bool) -> Network | Container:
    """A transducer is not one network, so it is left in its container."""
    kind = None if name == "-" else refuse_other_kinds(Path(name))
    # Only Kaldi's models come through a pipe, from an offset or gzipped, and so of no known kind.
    return _READERS[kind or KALDI_MODEL](name, custom, allow_commands)
