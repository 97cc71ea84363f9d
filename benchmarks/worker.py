"""Measures the cases that it is given, and prints each result as a line of JSON.

It waits for a line of input before it times anything. With `--together` it first compiles them
all, so that several workers can do that at once, and then be timed in turn.
"""

import argparse
import gc
import json
import sys
import time
import traceback
import warnings
from typing import Any

import nnkit
from benchmarks.cases import Case
from benchmarks.catalogue import cases_for
from benchmarks.timing import Measurement

MARK = "result: "


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seed", type=int)
    parser.add_argument("scale", type=float)
    parser.add_argument("rounds", type=int)
    parser.add_argument("numbers", type=int, nargs="+")
    parser.add_argument("--together", type=float, help="the time at which to stop compiling")
    options = parser.parse_args()
    # Natural gradient needs the limit on LAPACK's threads. A cache or rarer garbage collection
    # would hide some of the time that compiling takes.
    thresholds = gc.get_threshold()
    nnkit.configure(cache=False)
    gc.set_threshold(*thresholds)
    warnings.filterwarnings("ignore", "LSTM with projections is not supported with oneDNN")
    warnings.filterwarnings("ignore", "torchaudio.* has been deprecated")
    cases = cases_for(options.seed, options.scale)
    measurements: Any = (
        (number, _prepared(cases[number], options.together)) for number in options.numbers
    )
    if options.together:
        measurements = list(measurements)
    _say(None, [])
    sys.stdin.readline()
    for number, measurement in measurements:
        try:
            ready = isinstance(measurement, Measurement)
            rows = [*measurement.rows(options.rounds)] if ready else [measurement]
        except Exception as error:
            rows = [_problem(error)]
        del measurement
        _say(number, rows)


def _prepared(case: Case, deadline: float | None) -> Measurement | dict[str, Any]:
    if deadline and time.time() > deadline:
        return {"problem": "out of time"}
    try:
        return Measurement(case, alone=not deadline)
    except Exception as error:
        return _problem(error)


def _problem(error: Exception) -> dict[str, Any]:
    if isinstance(error, ModuleNotFoundError):
        return {"problem": f"needs {error.name}"}
    traceback.print_exception(error)
    return {"problem": f"failed with {type(error).__name__}", "failed": True}


def _say(number: int | None, rows: list) -> None:
    print(f"\n{MARK}{json.dumps([number, rows])}", flush=True)


if __name__ == "__main__":
    main()
