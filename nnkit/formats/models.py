"""Loading and saving a network, in nnkit's format or Kaldi's."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nnkit._core.errors import InputError
from nnkit._core.files import read_text, write_atomically
from nnkit.formats import nnet1, nnet3
from nnkit.formats.container import CTC, TRANSDUCER, read_container, read_kind
from nnkit.formats.file_kinds import KALDI_MODEL, is_container, kind_of, refuse_other_kinds
from nnkit.formats.network_config import read_network_config
from nnkit.formats.network_file import network_from, save_network
from nnkit.formats.recipe_files import files_to_write
from nnkit.formats.recogniser_file import recogniser_from
from nnkit.formats.transducer_file import transducer_from
from nnkit.graph import Network
from nnkit.layers.structure import overrides
from nnkit.tables import TokenReader, open_input, open_output
from nnkit.transducer.recogniser import TransducerRecogniser

_NNET3_LINE = re.compile(
    r"^\s*(component|(input|output|component|dim-range)-node)\s+\S+=", re.MULTILINE
)


def load(path: str | Path, *, custom: Mapping[str, Any] | None = None) -> Network:
    """Reads an nnkit, nnet3 or nnet1 model, in inference mode. No code in the file is run.

    Args:
        custom: A function, or a module of the same structure, for each component of a user's own.
            A module is copied, and the copy gets the file's weights.

    Raises:
        InputError: The file is missing, damaged, unsupported or from a newer nnkit.
    """
    return read_model(Path(path), custom or {})


def read_model(
    name: str | Path, custom: Mapping[str, Any] | None, *, allow_commands: bool = False
) -> Network:
    """A string may be anything that `tables.open_input` takes, if the model is Kaldi's.

    With `custom=None` it needs no user's own components, so the result may not run.
    """
    path = Path(name)
    if name != "-" and (path.is_dir() or (path.is_file() and is_container(path))):
        container = read_container(path)
        if container.kind == CTC:
            return recogniser_from(container).as_network()
        if container.kind == TRANSDUCER:
            raise InputError(
                f"{path}: holds a transducer, which is not one network. `nnkit decode` and "
                "nnkit.formats.load_recogniser read it."
            )
        return network_from(container, custom)
    if name != "-":
        refuse_other_kinds(path)
    with open_input(name, allow_commands=allow_commands) as reader:
        return _read_kaldi(reader)


def read_trainable(path: Path) -> Network | TransducerRecogniser:
    return transducer_from(read_container(path), {}) if is_transducer_file(path) else load(path)


def is_transducer_file(path: Path) -> bool:
    return path.is_file() and is_container(path) and read_kind(path) == TRANSDUCER


def read_definition(path: str | Path, seed: int | None = None) -> Network:
    """A new network from a YAML config, an nnet3 config or an nnet1 prototype."""
    if Path(path).is_file() and (is_container(Path(path)) or kind_of(Path(path)) == KALDI_MODEL):
        raise InputError(
            f"{path}: is a model, expected the definition of one. It needs no `nnkit init`; "
            "nnkit.load and `nnkit convert` read it."
        )
    text = read_text(Path(path))
    if re.search(r"^\s*(input|[\w-]+-layer)\s+\S+=", text, re.MULTILINE):
        raise InputError(f"{path}: is an xconfig; expand it with Kaldi's xconfig_to_configs.py.")
    if _NNET3_LINE.search(text):
        return nnet3.read_nnet3_config(path, seed or 0)
    if re.search(r"^\s*<", text, re.MULTILINE) and not re.search(r"^nodes:", text, re.MULTILINE):
        return nnet1.read_prototype(path, seed or 0)
    return read_network_config(path, seed=seed)


def save(network: Network, path: str | Path) -> None:
    """Writes the wiring, settings, weights and state, atomically."""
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


def save_kaldi(
    network: Network, path: str | Path, binary: bool = True, *, raw: bool = False
) -> None:
    """Writes nnet1 if it came from that and still fits it, and otherwise nnet3, atomically.

    Kaldi's scripts read a model's CMVN and subsampling from the files `cmvn_opts` and
    `frame_subsampling_factor` beside it. Those are written too, if the model needs them.

    Args:
        network: The network to write.
        path: The file, or `-` for standard output.
        binary: Whether to write Kaldi's binary form, or its text.
        raw: Leave out any transition model and priors.

    Raises:
        InputError: One of those two files is there already, and says something else.
        ValueError: Names the nodes that Kaldi cannot express.
    """
    kaldi = network.metadata.get("kaldi", {})
    beside = files_to_write(network, path, "transition_model" in kaldi and not raw)
    with open_output("-" if path == "-" else Path(path), binary=binary) as writer:
        try:
            if kaldi.get("format") == "nnet1" and nnet1.is_expressible(network):
                nnet1.write_nnet1(network, writer)
            else:
                nnet3.write_nnet3(network, writer, raw=raw)
        except InputError:
            raise
        except ValueError as error:
            raise ValueError(f"It cannot be written for Kaldi: {error}") from error
        # Before the model takes its place, so that it is never there without them.
        for file, text in beside.items():
            write_atomically(file, text.encode())


def _read_kaldi(reader: TokenReader) -> Network:
    token = reader.peek()
    if token in ("<Nnet3>", "<TransitionModel>"):
        return nnet3.read_nnet3(reader)
    if token.startswith("<") and token != "<NnetProto>":
        return nnet1.read_nnet1(reader)
    raise reader.error("an nnkit model, <Nnet3>, <TransitionModel> or <Nnet>")
