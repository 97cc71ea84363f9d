"""Reads and writes model files, nnkit's own and Kaldi's, and builds networks from definitions."""

from typing import TYPE_CHECKING

from nnkit._core.lazy import export_lazily
from nnkit.formats.definitions import read_definition
from nnkit.formats.kaldi_file import save_kaldi
from nnkit.formats.models import load, save
from nnkit.formats.network_config import read_network_config

__all__ = [
    "load",
    "load_recogniser",
    "read_definition",
    "read_network_config",
    "save",
    "save_kaldi",
    "save_recogniser",
]

if TYPE_CHECKING:
    from nnkit.formats.native.recogniser_file import load_recogniser, save_recogniser
else:
    # A user of plain networks should not wait for the recognisers' code.
    _HOME = "nnkit.formats.native.recogniser_file"
    export_lazily(globals(), {"load_recogniser": _HOME, "save_recogniser": _HOME})
