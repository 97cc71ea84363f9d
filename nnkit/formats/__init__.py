"""Model files and network configs."""

from nnkit.formats.models import load, read_definition, save, save_kaldi
from nnkit.formats.network_config import read_network_config
from nnkit.formats.recogniser_file import load_recogniser, save_recogniser

__all__ = [
    "load",
    "load_recogniser",
    "read_definition",
    "read_network_config",
    "save",
    "save_kaldi",
    "save_recogniser",
]
