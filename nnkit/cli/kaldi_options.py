"""Kaldi's way of writing options, for the commands that stand in for its programs."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from typer.core import TyperCommand

from nnkit._core.errors import InputError
from nnkit._core.files import read_text

logger = logging.getLogger(__name__)

# These tune Kaldi's compiler, logging and GPU, and change none of its results.
_IGNORED_GROUPS = "--optimization.", "--computation."
_IGNORED_FLAGS = {
    "--print-args",
    "--debug-computation",
    "--use-shortcut",
    "--cuda-use-tensor-cores",
    "--cuda-use-tf32-compute",
    "--cuda-cache-memory",
}
_IGNORED_VALUES = {
    "--verbose",
    "--cache-capacity",
    "--cached-compiler-in",
    "--cached-compiler-out",
    "--cuda-memory-proportion",
}


class _Option(NamedTuple):
    name: str
    value: str | None
    place: str = ""


class KaldiCommand(TyperCommand):
    """Also takes `--flag=true`, `--a_b` and `--config=FILE`.

    The last of a repeated option wins, and the command line wins over every config file.
    """

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        known = {name: each for each in self.params for name in each.opts if name.startswith("--")}
        options, others, rest = list[_Option](), list[str](), iter(args)
        for argument in rest:
            if argument == "--":
                others += [argument, *rest]
            elif argument.startswith("--"):
                name, value, _ = _split(argument)
                spaced = name in _IGNORED_VALUES or (name in known and not _is_flag(known[name]))
                options.append(
                    _Option(name, next(rest, None) if spaced and value is None else value)
                )
            else:
                others.append(argument)
        if any(option.name == "--help" for option in options):
            return super().parse_args(ctx, ["--help"])
        files = [Path(value) for name, value, _ in options if name == "--config" and value]
        spelt = dict[str, list[str]]()
        for option in [*(each for file in files for each in _read_config(file)), *options]:
            if not option.name.startswith(_IGNORED_GROUPS):
                spelt[option.name] = _spelt(option, known.get(option.name))
        return super().parse_args(
            ctx, [*(word for each in spelt.values() for word in each), *others]
        )


def _is_flag(parameter: Any) -> bool:
    return getattr(parameter, "is_flag", False)


def _split(argument: str, place: str = "") -> _Option:
    name, equals, value = argument.partition("=")
    return _Option(name.replace("_", "-").lower(), value.strip() if equals else None, place)


def _read_config(path: Path) -> Iterator[_Option]:
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        if not (text := line.partition("#")[0].strip()):
            continue
        option = _split(text, f"{path}:{number}: ")
        if not text.startswith("--"):
            raise InputError(f"{option.place}expected --name=value, found {text[:40]!r}.")
        if option.name == "--allow-commands":
            raise InputError(f"{option.place}only the command line can have --allow-commands.")
        if option.name == "--config":
            logger.warning(f"{option.place}as in Kaldi, a --config inside a config is not read.")
        yield option


def _spelt(option: _Option, parameter: Any) -> list[str]:
    """The option as Typer takes it."""
    # Only now, so that --help does not wait for NumPy.
    from nnkit.tables import parse_boolean

    name, value, place = option
    if name in _IGNORED_FLAGS or _is_flag(parameter):
        if value == "" or (is_set := parse_boolean(value or "")) is None:
            raise InputError(f"{place}{name} is {value!r}, expected true or false.")
        if parameter is None:
            return []
        return [name] if is_set else parameter.secondary_opts
    if parameter is None and name not in _IGNORED_VALUES:
        if place:
            raise InputError(f"{place}there is no option {name[:40]}.")
        # Typer refuses it, and suggests others.
        return [name]
    if value is None:
        raise InputError(f"{place}{name} needs a value, as in {name}=VALUE.")
    return [] if parameter is None else [f"{name}={value}"]
