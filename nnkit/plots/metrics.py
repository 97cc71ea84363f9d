"""Reading a run's `metrics.jsonl`, even while the run writes it."""

import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from nnkit._core.errors import InputError
from nnkit._core.files import note_input

Metrics = str | Path | Iterable[Mapping[str, Any]]


class MetricsLog:
    """A run's records. Of two for one step, as after a resume, the later counts."""

    def __init__(self, metrics: Metrics):
        if isinstance(metrics, str | Path):
            path = Path(metrics, "metrics.jsonl") if Path(metrics).is_dir() else Path(metrics)
            self.name, placed = str(path), _read(path)
        else:
            self.name = "metrics"
            placed = [(f"metrics[{index}]", each) for index, each in enumerate(metrics)]
        self._records: dict[str, dict[float, tuple[str, Mapping]]] = {"step": {}, "epoch": {}}
        for place, record in placed:
            if not isinstance(record, Mapping):
                raise InputError(f"{place}: expected an object, with a kind and a step.")
            step = _number(place, record, "step") if "step" in record else 0
            self._records.setdefault(str(record.get("kind", "epoch")), {})[step] = place, record

    def series(self, kind: str, key: str) -> dict[float, float]:
        """Returns a quantity by step. A null or infinite value is NaN, which leaves a gap."""
        records = sorted(self._records[kind].items(), key=lambda each: each[0])
        values = {step: _number(*each, key) for step, each in records if key in each[1]}
        return values if any(map(math.isfinite, values.values())) else {}


def _read(path: Path) -> list[tuple[str, Any]]:
    note_input(path)
    try:
        lines = path.read_bytes().split(b"\n")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from error
    records = []
    for number, line in enumerate(lines, start=1):
        try:
            records.append((f"{path}:{number}", json.loads(line)))
        except (ValueError, RecursionError) as error:
            # A last line with no newline may still be on its way.
            if line.strip() and number < len(lines):
                raise InputError(f"{path}:{number}: not a line of JSON.") from error
    return records


def _number(place: str, record: Mapping[str, Any], key: str) -> float:
    try:
        value = math.nan if record[key] is None else float(record[key])
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"{place}: {key} is {record[key]!r}, expected a number.") from error
    return value if math.isfinite(value) else math.nan
