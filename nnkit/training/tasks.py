"""Reads the config of whichever kind of training its `task` names."""

from pathlib import Path

from nnkit.errors import InputError
from nnkit.training.config import Config, TransducerConfig
from nnkit.training.hybrid import HybridConfig
from nnkit.yaml_files import read_yaml


def read_config(path: str | Path) -> Config | TransducerConfig | HybridConfig:
    """Reads and validates a config.

    Raises:
        InputError: Names the line that is not YAML, or each key that is unknown or has a bad value.
    """
    values = read_yaml(Path(path))
    task = values.get("task", "ctc") if isinstance(values, dict) else "ctc"
    if task == "hybrid":
        return HybridConfig.parse(values, path).located_in(Path(path).parent)
    if task == "transducer":
        return TransducerConfig.parse(values, path)
    if task != "ctc":
        raise InputError(f"{path}: task is {task!r}, expected 'ctc', 'transducer' or 'hybrid'.")
    return Config.parse(values, path)
