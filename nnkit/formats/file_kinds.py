"""Says what a file is by its first bytes, for a reader that was given the wrong one."""

import codecs
import re
from pathlib import Path

from nnkit._core.errors import InputError

KALDI_MODEL = "a Kaldi model"
DEFINITION = "the definition of a network"
_START_BYTES = 4096
_KINDS = {
    rb"\s*<NnetProto>": DEFINITION,
    rb"(\x00B|\s*)<(Nnet3|Nnet|TransitionModel)>": KALDI_MODEL,
    rb"(\x00B|\s*)<(DiagGMM|FullGMM)>": "a Kaldi GMM",
    rb"(\x00B|\s*)ContextDependency ": "a Kaldi tree",
    rb"\x00B[FDC][MV]|\s*\[\s": "a Kaldi matrix or vector",
    rb"[!-~]+ (\x00B| ?\[\s)": "a Kaldi archive",
    rb"\xd6\xfd\xb2\x7e": "an FST",
    rb"RIFF....WAVE|fLaC|OggS|ID3|NIST_1A|FORM....AIF": "audio",
    rb"PK\x03\x04": "a zip archive, such as a PyTorch checkpoint",
    rb"\x93NUMPY": "a NumPy array",
    rb"version https://git-lfs": "a Git LFS pointer, not the file that it stands for",
    rb"(?m)[^\x00]*^(nodes:|\s*(component|input-node|input|[\w-]+-layer) +\w+=)": DEFINITION,
    rb"(?m)[^\x00]*^(task|features|training|model):": "a training config",
}


def is_container(path: Path) -> bool:
    """Safetensors starts with eight bytes of length, and then JSON."""
    start = _start_of(path)
    return start[8:9] == b"{" and not start.startswith((b"\0B<", b"\x1f\x8b\x08"))


def kind_of(path: Path) -> str | None:
    """In words, if it is a regular file of a kind that is mistaken for a model."""
    if not path.is_file() or is_container(path):
        return None
    start = _start_of(path).removeprefix(codecs.BOM_UTF8)
    return next((kind for form, kind in _KINDS.items() if re.match(form, start, re.DOTALL)), None)


def refuse_other_kinds(path: Path) -> None:
    """Raises an `InputError` if the file is known to be no model."""
    kind = kind_of(path)
    if kind == DEFINITION:
        raise InputError(f"{path}: is {kind}, with no weights; `nnkit init` makes a model of it.")
    if kind not in (None, KALDI_MODEL):
        raise InputError(f"{path}: is {kind}, expected a neural network's model file.")


def _start_of(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(_START_BYTES)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}.") from error
