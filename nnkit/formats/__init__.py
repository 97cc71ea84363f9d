"""Model files and network configs."""

from nnkit.formats.models import load, save
from nnkit.formats.network_config import read_network_config
from nnkit.formats.recogniser_file import load_recogniser, save_recogniser

__all__ = ["load", "load_recogniser", "read_network_config", "save", "save_recogniser"]
