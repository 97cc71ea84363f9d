"""Markdown tables."""

from collections.abc import Iterable, Mapping
from typing import Any

from benchmarks.cases import Case

COLUMNS = [
    "Work",
    "Input",
    "Interface",
    "nnkit, ms",
    "Fastest peer, ms",
    "x peer",
    "x others",
    "Target",
    "Floor",
    "Compiling, s",
    "Peak MB",
]


def print_header(title: str, columns: list[str]) -> None:
    print(f"\n### {title}\n")
    print_row(columns)
    print_row("---" for _ in columns)


def print_row(cells: Iterable[object]) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def cells_of(case: Case, row: Mapping[str, Any]) -> list[str]:
    """`row` is one of `Trial.rows`, or says why there are none."""
    if "problem" in row:
        return [case.work, case.input, f"not run: {row['problem']}", *[""] * (len(COLUMNS) - 3)]
    seconds, peers = row["seconds"], row["peers"]
    ratios = {name: each / seconds for name, each in (peers | row["references"]).items()}
    best, share = min(peers, key=peers.get, default=None), row["floor"] / seconds
    return [
        case.work,
        "; ".join(filter(None, [case.input, row["note"]])),
        row["interface"],
        _figure(seconds * 1e3),
        f"{best} {_figure(peers[best] * 1e3)}" if best else "",
        _ratio(ratios[best]) if best else "",
        ", ".join(f"{name} {_ratio(each)}" for name, each in ratios.items() if name != best),
        _verdict(case, ratios, best, share),
        f"{share:.0%}" if share else "",
        "" if row["compiling"] is None else f"{row['compiling']:.1f}",
        "" if row["peak"] is None else f"{row['peak'] / 2**20:,.0f}",
    ]


def _verdict(case: Case, ratios: Mapping[str, float], best: str | None, share: float) -> str:
    verdicts = {}
    if case.target and (against := case.target.against or best) in ratios:
        name = f"{case.target.ratio:.2g}x {case.target.against or ''}".strip()
        verdicts[name] = ratios[against] >= case.target.ratio
    if case.floor_share:
        verdicts[f"{case.floor_share:.0%}"] = share >= case.floor_share
    return ", ".join(f"{name} {'met' if met else '**missed**'}" for name, met in verdicts.items())


def _figure(value: float) -> str:
    return f"{value:,.{(value < 100) + (value < 10)}f}"


def _ratio(value: float) -> str:
    return f"{value:.{1 + (value < 10) + (value < 0.2)}f}"
