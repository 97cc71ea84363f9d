"""Reads the config of whichever kind of training its `task` names."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from nnkit._core.errors import InputError
from nnkit._core.yaml_files import parse_yaml, read_yaml
from nnkit.training.config import Config, TransducerConfig
from nnkit.training.hybrid import HybridConfig

DEMO_CONFIG = Path(__file__).with_name("demo.yaml")
_TRANSDUCER_ONLY = TransducerConfig.model_fields.keys() - Config.model_fields.keys()


def read_config(
    path: str | Path, overrides: Iterable[str] = ()
) -> Config | TransducerConfig | HybridConfig:
    """Reads and validates a config.

    Args:
        overrides: Each like `training.epochs=5`, with a value as the file would have it.

    Raises:
        InputError: Names the line that is not YAML, or each key that is unknown or has a bad value.
    """
    values, source = read_yaml(Path(path)), str(path)
    for override in overrides if isinstance(values, dict) else ():
        values, source = _overridden(values, override), f"{path} with --set"
    task = values.get("task", "ctc") if isinstance(values, dict) else "ctc"
    if isinstance(values, dict) and "task" not in values:
        for key in sorted(values.keys() & _TRANSDUCER_ONLY):
            raise InputError(f"{source}: {key} is a setting only with 'task: transducer'.")
    if task == "hybrid":
        return HybridConfig.parse(values, source).located_in(Path(path).parent)
    if task == "transducer":
        return TransducerConfig.parse(values, source)
    if task != "ctc":
        raise InputError(f"{source}: task is {task!r}, expected 'ctc', 'transducer' or 'hybrid'.")
    return Config.parse(values, source)


def _overridden(values: dict[str, Any], override: str) -> dict[str, Any]:
    key, equals, text = override.partition("=")
    if not equals or not all(names := key.strip().split(".")):
        raise InputError(f"--set {override}: expected key=value, such as training.epochs=5.")

    def replaced(section: Any, names: list[str]) -> Any:
        if not names:
            return parse_yaml(text, f"--set {key}")
        if not isinstance(section, dict | None):
            raise InputError(f"--set {key}: {names[0]} would be inside a value, not a section.")
        # A copy, since YAML's anchors let two sections be one object.
        section = section or {}
        return section | {names[0]: replaced(section.get(names[0]), names[1:])}

    return replaced(values, names)
