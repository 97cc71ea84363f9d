"""A network in one of Kaldi's model files, nnet3's or nnet1's."""

from contextlib import suppress
from pathlib import Path

from nnkit._core.errors import InputError
from nnkit._core.files import write_atomically
from nnkit.formats import nnet1, nnet3
from nnkit.formats.recipe_files import files_to_write
from nnkit.graph import Network
from nnkit.tables import TokenWriter, open_input, open_output


def read_kaldi(name: str | Path, allow_commands: bool) -> Network:
    """Goes by the first token, which a pipe or a gzipped file has too."""
    with open_input(name, allow_commands=allow_commands) as reader:
        token = reader.peek()
        if token in ("<Nnet3>", "<TransitionModel>"):
            return nnet3.read_nnet3(reader)
        if token.startswith("<") and token != "<NnetProto>":
            return nnet1.read_nnet1(reader)
        raise reader.error("an nnkit model, <Nnet3>, <TransitionModel> or <Nnet>")


def save_kaldi(
    network: Network, path: str | Path, binary: bool = True, *, raw: bool = False
) -> None:
    """Writes a network as a model file that Kaldi's programs read.

    A network that came from nnet1 is written as nnet1 while it still fits that, and any other as
    nnet3. Only the nodes that its outputs need are written. The file is replaced atomically.

    Kaldi's scripts read a model's CMVN and subsampling from the files `cmvn_opts` and
    `frame_subsampling_factor` beside it. Those are written too, if the model needs them.

    Args:
        network: The network to write. It needs a node that is tagged `output`.
        path: The file, or `-` for standard output.
        binary: Whether to write Kaldi's binary form, or its text.
        raw: Whether to leave out any transition model and priors, which make the file a `.mdl`.

    Raises:
        InputError: The file cannot be written, or one of those two files is there already and
            says something else.
        ValueError: Kaldi cannot express some nodes, which the message names.

    Example:
        >>> from pathlib import Path
        >>> import nnkit
        >>> g = nnkit.Builder()
        >>> x = g.input("input", 2)
        >>> _ = g.layer(nnkit.layers.Tanh, g.append(x, g.offset(x, 1)), name="tanh", tags="output")
        >>> nnkit.formats.save_kaldi(g.build(), "final.raw", binary=False)
        >>> print(Path("final.raw").read_text().splitlines()[2])
        component-node name=tanh component=tanh input=Append(input, Offset(input, 1))
    """
    kaldi = network.kaldi
    beside = files_to_write(network, path, kaldi.transition_model is not None and not raw)
    with open_output("-" if path == "-" else Path(path), binary=binary) as writer:
        try:
            _write(network, writer, kaldi.format == "nnet1", raw)
        except InputError:
            raise
        except ValueError as error:
            raise ValueError(f"It cannot be written for Kaldi: {error}") from error
        # Before the model takes its place, so that it is never there without them.
        for file, text in beside.items():
            write_atomically(file, text.encode())


def _write(network: Network, writer: TokenWriter, try_nnet1: bool, raw: bool) -> None:
    if try_nnet1:
        with suppress(nnet1.NotNnet1):
            return nnet1.write_nnet1(network, writer)
    return nnet3.write_nnet3(network, writer, raw=raw)
