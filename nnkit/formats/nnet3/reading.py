"""Reading a raw nnet3 network or a `.mdl` file."""

import re

from flax import nnx

from nnkit._core.budget import limiting_unstored
from nnkit._core.errors import InputError
from nnkit._core.host import aligned_zeros, zero_key
from nnkit.formats.nnet3.building import build_network
from nnkit.formats.nnet3.components import FileComponent, make_component
from nnkit.formats.nnet3.fields import read_fields
from nnkit.formats.nnet3.lines import Line
from nnkit.formats.nnet3.table import TYPES
from nnkit.formats.nnet3.transitions import read_transitions
from nnkit.graph import KaldiMetadata, Network
from nnkit.tables import TokenReader

_TYPE = re.compile(r"<(\w+Component)>")
_TOKEN_START = re.compile(rb"<")


def read_nnet3(reader: TokenReader) -> Network:
    """Reads a raw nnet3 network, or a `.mdl` file, whether binary or text.

    Args:
        reader: The file, as `nnkit.tables.open_input` gives it.

    Returns:
        The network, in inference mode. Any transition model and priors are in its `kaldi`.

    Raises:
        InputError: The file has a fault, whose place the message names, or has unsupported
            components, all of which it names.
    """
    transitions = priors = None
    reader.source.allocate = aligned_zeros
    if reader.peek() == "<TransitionModel>":
        transitions = read_transitions(reader)
        _check_is_network(reader)
    reader.expect("<Nnet3>")
    reader.line(ended=True)
    lines = []
    while text := reader.line(ended=True).strip():
        lines.append(Line(text, f"{reader.name}: in the line before byte {reader.offset}"))
    with limiting_unstored():
        components = _ComponentReader(reader).read_all()
    reader.expect("</Nnet3>")
    if transitions:
        for token in ("<LeftContext>", "<RightContext>"):
            reader.expect(token)
            reader.integer()
        reader.expect("<Priors>")
        priors = reader.vector().tolist()
    kaldi = KaldiMetadata(transition_model=transitions, priors=priors)
    stream = nnx.RngStream(zero_key(), tag="dropout")
    network = build_network(lines, components, reader.name, stream, kaldi)
    network.eval()
    return network


def _check_is_network(reader: TokenReader) -> None:
    """Other kinds of model start with a transition model too."""
    others = {
        "<DIMENSION>": "a GMM",
        "<SGMM2>": "a subspace GMM",
        "<Nnet>": "an nnet2 model",
        "": "only a transition model",
    }
    if found := others.get("" if reader.at_end() else reader.peek()):
        raise InputError(
            f"{reader.name}: holds {found}, expected an nnet3 or nnet1 network. Hybrid training "
            "can take its transition model, as model.transition_model."
        )


class _ComponentReader:
    def __init__(self, reader: TokenReader):
        self.reader, self.rngs = reader, nnx.Rngs(zero_key())
        self.unsupported: dict[str, list[str]] = {}

    def read_all(self) -> dict[str, FileComponent]:
        reader, components = self.reader, {}
        reader.expect("<NumComponents>")
        for _ in range(reader.integer()):
            reader.expect("<ComponentName>")
            if reader.peek() in components:
                raise reader.error("a name that no other component has")
            name = reader.token("a component's name")
            components[name] = self._read(name)
        if self.unsupported:
            kinds = (f"{kind} ({', '.join(names)})" for kind, names in self.unsupported.items())
            raise InputError(f"{reader.name}: has unsupported components: {'; '.join(kinds)}.")
        return components

    def _read(self, name: str, nested: bool = False) -> FileComponent | None:
        reader, start = self.reader, self.reader.offset
        match = _TYPE.fullmatch(reader.peek())
        if not match or (nested and match[1] == "CompositeComponent"):
            raise reader.error("the type of a component")
        opening, closing = reader.token(), f"</{match[1]}>"
        if match[1] not in TYPES:
            self.unsupported.setdefault(match[1], []).append(name)
            self._skip_past(closing)
            return None
        try:
            values = read_fields(reader, TYPES[match[1]].fields)
            if "components" in values:
                values["components"] = [self._read(name, True) for _ in range(values["components"])]
                values["max_rows"] = values["max_rows"] or None
            # Some old files close a component with its opening token.
            if not reader.accept(opening):
                reader.expect(closing)
            if None in values.get("components", ()):
                return None
            return make_component(match[1], values, self.rngs)
        except InputError as error:
            if nested:
                raise
            raise InputError(f"{str(error).removesuffix('.')}, in component {name!r}.") from error
        except (ValueError, TypeError, ArithmeticError, LookupError) as error:
            where = f"{reader.name}: at byte {start}, component {name!r}"
            raise InputError(f"{where} is not a valid {match[1]}: {error}") from error

    def _skip_past(self, closing: str) -> None:
        source = self.reader.source
        while not source.accept(f"{closing} ".encode()):
            source.accept(b"<")
            source.until(_TOKEN_START)
            if not source.look(1):
                raise self.reader.error(closing)
