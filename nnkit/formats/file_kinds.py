"""Says what a file is by its first bytes, to choose its reader or to name a wrong file."""

import codecs
import re
from pathlib import Path

from nnkit._core.errors import InputError

MODELS = NNKIT_MODEL, KALDI_MODEL = "an nnkit model", "a Kaldi model"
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


def kind_of(path: Path) -> str | None:
    """In words. None if it is of no known kind, or is not a regular file."""
    if not path.is_file():
        return None
    try:
        with path.open("rb") as file:
            start = file.read(_START_BYTES)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}.") from error
    # Safetensors starts with eight bytes of length, and then JSON.
    if start[8:9] == b"{" and not start.startswith((b"\0B<", b"\x1f\x8b\x08")):
        return NNKIT_MODEL
    start = start.removeprefix(codecs.BOM_UTF8)
    return next((kind for form, kind in _KINDS.items() if re.match(form, start, re.DOTALL)), None)


def is_container(path: Path) -> bool:
    return kind_of(path) == NNKIT_MODEL


def refuse_other_kinds(path: Path) -> str | None:
    """Returns the file's kind, and raises an `InputError` if it is known to be no model."""
    if path.is_dir():
        raise InputError(f"{path}: is a directory; name the model file in it.")
    kind = kind_of(path)
    if kind == DEFINITION:
        raise InputError(f"{path}: is {kind}, with no weights; `nnkit init` makes a model of it.")
    if kind not in (None, *MODELS):
        raise InputError(f"{path}: is {kind}, expected a neural network's model file.")
    return kind
