"""The results as Markdown: the full table, and the headline rows that are drawn from it."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks.cases import Case

COLUMNS = {
    "Work": 'What is timed. A "Tenfold" row is one call on ten times the input of "a tenth".',
    "Input": "For an LSTM: time, batch, input, cell and any projection. For an RNN-T loss: batch, "
    'time, labels, tokens and any joint\'s width. "1 in 3" is subsampling, and "both ways" is '
    "bidirectional.",
    "Interface": "How nnkit is called: a pure function, an NNX module, a `Network`, or as named.",
    "nnkit, ms": "nnkit's time.",
    "Fastest peer, ms": 'The fastest other program that does the same work, and its time. "2 x" is '
    "two processes at once.",
    "x peer": "That peer's time over nnkit's, so above 1 nnkit is faster.",
    "x others": "The same ratio for slower peers, and for reference calls that do other work.",
    "Target": 'The project\'s goal for the row, and whether this run met or **missed** it. "2x" is '
    'a goal for "x peer", or for the ratio that it names; "0.083x a tenth" allows twelve times a '
    'tenth\'s time. A percentage is a goal for "Roofline". A miss is about speed, not correctness.',
    "Roofline": "The least time that the work could take, as a share of nnkit's. It is the FLOPs "
    "of the needed matrix products, at the best rate of a large one in the same rounds. For "
    "tables, loading and the loss from logits, it is the bytes moved, at the speed of memory.",
    "Compiling, s": "What the first call takes beyond the others. For a command, that is what its "
    "cache saves. For training, it includes natural gradient's start-up.",
    "Peak MB": "What a call adds: XLA's figure for one jitted program, and otherwise the growth of "
    "the heap or the resident size. For a command, the whole process. A + marks a peak of the "
    "resident size alone, which can miss up to 64 MB a thread that the allocator reuses.",
}
# Each headline covers every row whose "work: input" matches its pattern.
HEADLINES = {
    "Projected LSTM, forward": "Projected LSTM, forward",
    "Projected LSTM, training": "Projected LSTM, training",
    "LSTM without a projection, forward": "LSTM, forward",
    "LSTM without a projection, training": "LSTM, training",
    "Two-layer BLSTM on unequal lengths, forward": "Stacked BLSTM, forward",
    "Two-layer BLSTM on unequal lengths, training": "Stacked BLSTM, training",
    "LSTM, one frame a call": "Streaming steps",
    "Feed-forward layers, training": r"\d+ ReLU layers",
    "Kaldi's models: `nnkit compute` on an hour of features": r".*, whole process: (?!1 x)",
    "Kaldi's models: `nnkit compute` on one utterance": ".*, whole process: 1 x",
    "Kaldi's models: inference from Python": r"\S+, inference",
    "Kaldi's models: training": r".*, \d+ training steps",
    "Kaldi's models: loading and copying": ".*, (loading|copying)",
    "Reading Kaldi's tables": "Reading",
    "RNN-T loss and its gradient": "RNN-T loss",
    "RNN-T beam search": "Beam search",
}
HEADLINE_BLOCK = re.compile(r"(?<=<!-- headlines -->\n).*(?=<!-- end of headlines -->)", re.DOTALL)
FULL_PAGE = """\
<!-- `make bench` writes this page. -->

# Every benchmark

{conditions}

[Benchmarks](benchmarks.md) has the headline rows and the method.

## Columns

{columns}

## Results

{results}
"""


def write_pages(folder: Path, conditions: str, rows: Sequence[Sequence[str]]) -> None:
    """Writes benchmarks-full.md, and renews the headline rows of any benchmarks.md beside it."""
    columns, results = _table(["Column", "Meaning"], COLUMNS.items()), _table(list(COLUMNS), rows)
    folder.mkdir(parents=True, exist_ok=True)
    full = FULL_PAGE.format(conditions=conditions, columns=columns, results=results)
    (folder / "benchmarks-full.md").write_text(full, "utf-8")
    if (page := folder / "benchmarks.md").exists():
        block = f"\n{conditions}\n\n{headline_table(rows)}\n\n"
        page.write_text(HEADLINE_BLOCK.sub(lambda _: block, page.read_text("utf-8")), "utf-8")


def headline_table(rows: Iterable[Sequence[str]]) -> str:
    """The best and the worst result of each headline, over all its inputs and interfaces."""
    records, lines = [dict(zip(COLUMNS, row, strict=True)) for row in rows], []
    for title, pattern in HEADLINES.items():
        found = [
            r for r in records if r["x peer"] and re.match(pattern, "{Work}: {Input}".format(**r))
        ]
        if found:
            found.sort(key=lambda record: float(record["x peer"]))
            named = found[0]["Work"] != found[-1]["Work"]
            compiling = max(filter(None, (r["Compiling, s"] for r in found)), key=float, default="")
            lines.append([title, _result(found[-1], named), _result(found[0], named), compiling])
    return _table(["Work", "Best", "Worst", "Compiling, s"], lines)


def _result(record: Mapping[str, str], with_work: bool) -> str:
    peer = record["Fastest peer, ms"].rpartition(" ")[0].rpartition(" x ")[2]
    work = f"{record['Work'].partition(',')[0]}; " * with_work
    return f"**{record['x peer']}x** {peer} ({work}{record['Interface']})"


def print_header(title: str, columns: list[str]) -> None:
    print(f"\n### {title}\n\n{_table(columns, [])}", flush=True)


def print_row(cells: Iterable[object]) -> None:
    print(_line(cells), flush=True)


def _table(columns: list[str], rows: Iterable[Iterable[object]]) -> str:
    return "\n".join(map(_line, [columns, ["---"] * len(columns), *rows]))


def _line(cells: Iterable[object]) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def cells_of(case: Case, row: Mapping[str, Any]) -> list[str]:
    """`row` is one of `Measurement.rows`, or says why there are none."""
    if "problem" in row:
        return [case.work, case.input, f"not run: {row['problem']}", *[""] * (len(COLUMNS) - 3)]
    seconds, peers = row["seconds"], row["peers"]
    ratios = {name: each / seconds for name, each in (peers | row["references"]).items()}
    best, share = min(peers, key=peers.get, default=None), row["roofline"] / seconds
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
    if case.target and (against := case.target.against or best or "") in ratios:
        name = f"{case.target.ratio:.2g}x {case.target.against or ''}".strip()
        verdicts[name] = ratios[against] >= case.target.ratio
    if case.roofline_share:
        verdicts[f"{case.roofline_share:.0%}"] = share >= case.roofline_share
    return ", ".join(f"{name} {'met' if met else '**missed**'}" for name, met in verdicts.items())


def _figure(value: float) -> str:
    return f"{value:,.{(value < 100) + (value < 10)}f}"


def _ratio(value: float) -> str:
    return f"{value:.{1 + (value < 10) + (value < 0.2)}f}"
