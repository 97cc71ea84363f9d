"""The kinds of training. A new one is a subclass of `Task`, and an entry in `TASKS`."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from nnkit._core.errors import InputError
from nnkit._core.yaml_files import parse_yaml, read_yaml
from nnkit.training.config import TaskConfig
from nnkit.training.tasks.base import Task, Validation
from nnkit.training.tasks.ctc import CTCTask
from nnkit.training.tasks.hybrid.task import HybridTask
from nnkit.training.tasks.transducer import TransducerTask

__all__ = ["DEMO_CONFIG", "TASKS", "Task", "Validation", "read_config", "task_for"]

TASKS: dict[str, type[Task]] = {"ctc": CTCTask, "transducer": TransducerTask, "hybrid": HybridTask}
"""Each task, under the name that a config gives as its `task`."""
_DEFAULT_TASK = "ctc"

DEMO_CONFIG = Path(__file__).with_name("demo.yaml")
"""The config of `nnkit train demo`."""


def task_for(config: TaskConfig) -> type[Task]:
    """Finds the task that a config is for.

    Args:
        config: A run's settings.

    Returns:
        The class that `TASKS` has under the config's `task`.
    """
    return TASKS[config.task]


def read_config(path: str | Path, overrides: Iterable[str] = ()) -> Any:
    """Reads and validates the YAML config of a training run.

    Args:
        path: The file.
        overrides: Each like `training.epochs=5`, with a value as the file would have it.

    Returns:
        A `Config`, `TransducerConfig` or `hybrid.HybridConfig`, as the file's `task` says.

    Raises:
        InputError: Names the line that is not YAML, or each key that is unknown or has a bad value.

    Example:
        >>> from nnkit import training
        >>> from nnkit.training.tasks import DEMO_CONFIG
        >>> config = training.read_config(DEMO_CONFIG, ["training.epochs=2"])
        >>> config.task, config.training.epochs
        ('ctc', 2)
    """
    values, source = read_yaml(Path(path)), str(path)
    name = _DEFAULT_TASK
    if isinstance(values, dict):
        for override in overrides:
            values, source = _overridden(values, override), f"{path} with --set"
        name = _task_name(values, source)
    return TASKS[name].config_type.parse(values, source).located_in(Path(path).parent)


def _task_name(values: dict[str, Any], source: str) -> str:
    if "task" not in values:
        unknown = values.keys() - TASKS[_DEFAULT_TASK].config_type.model_fields.keys()
        for name, task in TASKS.items():
            for key in sorted(unknown & task.config_type.model_fields.keys()):
                raise InputError(f"{source}: {key} is a setting only with 'task: {name}'.")
    # A list, since the value may be one that cannot be hashed.
    if (name := values.get("task", _DEFAULT_TASK)) not in [*TASKS]:
        *others, last = map(repr, TASKS)
        raise InputError(f"{source}: task is {name!r}, expected {', '.join(others)} or {last}.")
    return name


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
