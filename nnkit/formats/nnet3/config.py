"""A new network from an nnet3 config."""

import math
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from flax import nnx

from nnkit._core.budget import check_values, is_rehearsal, rehearsed
from nnkit._core.checks import check_range
from nnkit._core.errors import InputError, raise_problems
from nnkit._core.files import read_text
from nnkit._core.host import placeholder
from nnkit.formats.nnet3.components import Made, make_component
from nnkit.formats.nnet3.fields import Codec, Values
from nnkit.formats.nnet3.lines import Line
from nnkit.formats.nnet3.table import KINDS
from nnkit.formats.nnet3.wiring import wire
from nnkit.graph import Network
from nnkit.tables import open_input

MOST_TAPS = 10_000


def read_nnet3_config(path: str | Path, seed: int = 0) -> Network:
    """Initialises it as nnet3-init does, though with other random numbers.

    A file that the config names is sought in the working directory, and then beside the config.
    """
    return rehearsed(partial(_build, Path(path), read_text(Path(path)), seed))


def _build(path: Path, config: str, seed: int) -> Network:
    rngs = nnx.Rngs(seed)
    texts = (text.partition("#")[0].strip() for text in config.splitlines())
    lines = [Line(text, f"{path}:{number}") for number, text in enumerate(texts, start=1) if text]
    defining = [line for line in lines if line.kind == "component"]
    raise_problems(
        [
            f"{line.source}: {name} is not a supported type of component."
            for line in defining
            if (name := line.values.get("type", "NoOpComponent")) not in KINDS
        ]
    )
    generator = _NoDraws() if is_rehearsal() else np.random.default_rng(seed)
    maker, components = _Maker(path.parent, rngs, generator), {}
    for line in defining:
        if (name := line.take("name")) in components:
            raise line.error(f"there are two components named {name!r}.")
        components[name] = maker.make(line)
    network = wire(
        [line for line in lines if line.kind != "component"],
        components,
        str(path),
        rngs.dropout.fork(),
    )
    if not network.tagged("output"):
        raise InputError(f"{path}: has no output-node.")
    return network


class _NoDraws:
    def normal(self, size: tuple[int, ...]) -> np.ndarray:
        return placeholder(size)


class _Maker:
    def __init__(self, directory: Path, rngs: nnx.Rngs, generator: np.random.Generator | _NoDraws):
        self.directory, self.rngs, self.generator = directory, rngs, generator

    def make(self, line: Line, nested: bool = False) -> Made:
        type_name = line.take("type")
        if type_name not in KINDS or (nested and type_name == "CompositeComponent"):
            raise line.error(f"{type_name} is not a supported type of component here.")
        fields = {field.key: field for field in KINDS[type_name].fields if field.key}
        values: Values = {"generator": self.generator}
        for key in [key for key in line.values if key in fields]:
            values[fields[key].name] = self._value(line, key, fields[key].codec)
        children = [
            self.make(Line(line.take(f"component{n + 1}"), line.source), nested=True)
            for n in range(values.pop("children", 0))
        ]
        line.finish(fields)
        if type_name == "CompositeComponent":
            values["components"] = children
        if values.get("param_stddev", 0) < 0:
            del values["param_stddev"]
        try:
            if "filters_in" in values:
                _check_convolution(values)
            return make_component(type_name, values, self.rngs)
        except KeyError as error:
            keys = (key for key, field in fields.items() if field.name == error.args[0])
            raise line.error(f"{next(keys, 'num-components')}= is missing.") from None
        except (ValueError, TypeError) as error:
            raise line.error(f"{type_name}: {error}") from error

    def _value(self, line: Line, key: str, codec: Codec) -> Any:
        value = line.take(key, codec.parse)
        if not isinstance(value, Path):
            return value
        beside = self.directory / value
        try:
            with open_input(beside if beside.exists() and not value.exists() else value) as reader:
                return codec.read(reader)
        except InputError as error:
            raise line.error(str(error)) from error


def _check_convolution(values: Values) -> None:
    """Its taps are listed, and a unit kernel is made, before the layer can count its weights."""
    taps = len(values.get("offsets", ())) or math.prod(
        len(values[name]) for name in ("time_offsets", "height_offsets")
    )
    check_range("The number of offsets", taps, 1, MOST_TAPS)
    check_values(taps * values["filters_in"] * values["filters_out"])
