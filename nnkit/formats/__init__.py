"""Model files."""

from nnkit.formats.recogniser_file import load_recogniser, save_recogniser

__all__ = ["load_recogniser", "save_recogniser"]
