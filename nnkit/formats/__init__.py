"""Reads and writes model files, nnkit's own and Kaldi's, and builds networks from definitions."""

import importlib
from typing import TYPE_CHECKING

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
    from nnkit.formats.recogniser_file import load_recogniser, save_recogniser
else:
    # Recognisers need the audio libraries, which a user of plain networks should not wait for.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module("nnkit.formats.recogniser_file"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
