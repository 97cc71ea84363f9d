"""The transition model at the start of a `.mdl` file, as JSON values. nnkit only carries it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nnkit.formats.reading import MAX_SIZE
from nnkit.tables import TokenReader, TokenWriter, open_input

TransitionModel = Mapping[str, Any]
"""Has `entries` of the topology, `tuples` and `log_probs`.

An entry has `phones` and `states`. A state is its forward and self-loop pdf classes, and a list of
`[next state, probability]`. A tuple is a phone, a state, and its forward and self-loop pdfs.
"""
_NO_PDF = -1


def read_transition_model(path: str | Path) -> TransitionModel:
    """Reads the transition model at the start of a Kaldi model, which may be a GMM.

    Args:
        path: A `.mdl` file, or a transition model alone, binary or text.

    Returns:
        The model as JSON values, the form that `Network.kaldi.transition_model` has: the
        topology's `entries`, the `tuples` of phone, state and pdfs, and the `log_probs`.

    Raises:
        InputError: The file is missing or damaged, or does not start with a transition model.
    """
    with open_input(Path(path)) as reader:
        return read_transitions(reader)


def pdf_count(model: TransitionModel) -> int:
    return 1 + max((pdf for each in model["tuples"] for pdf in each[2:]), default=-1)


def read_transitions(reader: TokenReader) -> TransitionModel:
    reader.expect("<TransitionModel>")
    reader.expect("<Topology>")
    entries = _read_binary_entries(reader) if reader.binary else _read_text_entries(reader)
    reader.expect("</Topology>")
    token, tuples = reader.expect("<Triples>", "<Tuples>"), []
    for _ in range(reader.integer()):
        values = [reader.integer() for _ in range(3 if token == "<Triples>" else 4)]
        tuples.append([*values, values[-1]][:4])
    reader.expect(token.replace("<", "</"))
    reader.expect("<LogProbs>")
    log_probs = reader.vector().tolist()
    reader.expect("</LogProbs>")
    reader.expect("</TransitionModel>")
    return {"entries": entries, "tuples": tuples, "log_probs": log_probs}


def write_transitions(writer: TokenWriter, model: TransitionModel) -> None:
    entries = model["entries"]
    is_hmm = all(state[0] == state[1] for entry in entries for state in entry["states"])
    writer.token("<TransitionModel>")
    writer.newline()
    writer.token("<Topology>")
    (_write_binary_entries if writer.binary else _write_text_entries)(writer, entries, is_hmm)
    writer.token("</Topology>")
    writer.newline()
    name = "Triples" if is_hmm else "Tuples"
    writer.token(f"<{name}>")
    writer.integer(len(model["tuples"]))
    for each in model["tuples"]:
        writer.newline()
        for value in each[: 3 if is_hmm else 4]:
            writer.integer(value)
    writer.newline()
    writer.token(f"</{name}>")
    writer.token("<LogProbs>")
    writer.vector(model["log_probs"])
    writer.token("</LogProbs>")
    writer.token("</TransitionModel>")
    writer.newline()


def _read_binary_entries(reader: TokenReader) -> list[dict]:
    reader.integers()
    entry_of_phone, count = reader.integers(), reader.integer()
    is_hmm, entries = count != -1, []
    for index in range(count if is_hmm else reader.integer()):
        states = []
        for _ in range(reader.integer()):
            forward = reader.integer()
            classes = forward, forward if is_hmm else reader.integer()
            arcs = [[reader.integer(), reader.number()] for _ in range(reader.integer())]
            states.append([*classes, arcs])
        phones = [phone for phone, each in enumerate(entry_of_phone) if each == index]
        entries.append({"phones": phones, "states": states})
    return entries


def _read_text_entries(reader: TokenReader) -> list[dict]:
    entries = []
    while reader.accept("<TopologyEntry>"):
        reader.expect("<ForPhones>")
        phones, states = [], []
        while not reader.accept("</ForPhones>"):
            phones.append(reader.integer())
            if not 0 < phones[-1] <= MAX_SIZE:
                raise reader.error(f"a phone from 1 to {MAX_SIZE}", str(phones[-1]))
        while reader.accept("<State>"):
            reader.expect(str(len(states)))
            forward = loop = reader.integer() if reader.accept("<PdfClass>") else _NO_PDF
            if reader.accept("<ForwardPdfClass>"):
                forward = reader.integer()
                reader.expect("<SelfLoopPdfClass>")
                loop = reader.integer()
            arcs = []
            while reader.accept("<Transition>"):
                arcs.append([reader.integer(), reader.number()])
            reader.expect("</State>")
            states.append([forward, loop, arcs])
        reader.expect("</TopologyEntry>")
        entries.append({"phones": phones, "states": states})
    return entries


def _write_binary_entries(writer: TokenWriter, entries: list[dict], is_hmm: bool) -> None:
    indices = {phone: index for index, entry in enumerate(entries) for phone in entry["phones"]}
    writer.integers(sorted(indices))
    writer.integers(indices.get(phone, -1) for phone in range(max(indices, default=-1) + 1))
    if not is_hmm:
        writer.integer(-1)
    writer.integer(len(entries))
    for entry in entries:
        writer.integer(len(entry["states"]))
        for forward, loop, arcs in entry["states"]:
            for value in (forward, len(arcs)) if is_hmm else (forward, loop, len(arcs)):
                writer.integer(value)
            for state, probability in arcs:
                writer.integer(state)
                writer.number(probability)


def _write_text_entries(writer: TokenWriter, entries: list[dict], is_hmm: bool) -> None:
    for entry in entries:
        phones = " ".join(map(str, entry["phones"]))
        writer.text(f"\n<TopologyEntry>\n<ForPhones>\n{phones}\n</ForPhones>\n")
        for index, (forward, loop, arcs) in enumerate(entry["states"]):
            classes = f"<ForwardPdfClass> {forward} <SelfLoopPdfClass> {loop} "
            classes = "" if forward == _NO_PDF else f"<PdfClass> {forward} " if is_hmm else classes
            moves = "".join(f"<Transition> {state} {chance:.9g} " for state, chance in arcs)
            writer.text(f"<State> {index} {classes}{moves}</State>\n")
        writer.text("</TopologyEntry>\n")
