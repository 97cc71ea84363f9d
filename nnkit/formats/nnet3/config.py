"""A new network from an nnet3 config."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from flax import nnx

from nnkit._core.budget import is_dry_run, with_dry_run
from nnkit._core.errors import InputError, raise_problems
from nnkit._core.files import read_text
from nnkit._core.host import placeholder
from nnkit.formats.nnet3.building import build_network
from nnkit.formats.nnet3.components import FileComponent, make_component
from nnkit.formats.nnet3.fields import Codec, Values
from nnkit.formats.nnet3.lines import Line
from nnkit.formats.nnet3.table import TYPES
from nnkit.formats.reading import find_file
from nnkit.graph import KaldiMetadata, Network
from nnkit.tables import open_input


def read_nnet3_config(path: str | Path, seed: int = 0) -> Network:
    """Builds a network from an nnet3 config, as nnet3-init does, though with other random numbers.

    Args:
        path: The config, such as `final.config`. A matrix file that it names is sought in the
            working directory, and then beside the config.
        seed: The seed of the weights, and of dropout.

    Returns:
        The new network, in training mode.

    Raises:
        InputError: The file is missing or has a fault, whose line the message names, or the model
            would be too large.
    """
    return with_dry_run(partial(_build, Path(path), read_text(Path(path)), seed))


def _build(path: Path, config: str, seed: int) -> Network:
    rngs = nnx.Rngs(seed)
    texts = (text.partition("#")[0].strip() for text in config.splitlines())
    lines = [Line(text, f"{path}:{number}") for number, text in enumerate(texts, start=1) if text]
    defining = [line for line in lines if line.kind == "component"]
    raise_problems(
        [
            f"{line.source}: {name} is not a supported type of component."
            for line in defining
            if (name := line.values.get("type", "NoOpComponent")) not in TYPES
        ]
    )
    generator = _NoDraws() if is_dry_run() else np.random.default_rng(seed)
    reader, components = _ComponentReader(path.parent, rngs, generator), {}
    for line in defining:
        if (name := line.take("name")) in components:
            raise line.error(f"there are two components named {name!r}.")
        components[name] = reader.read(line)
    nodes = [line for line in lines if line.kind != "component"]
    network = build_network(nodes, components, str(path), rngs.dropout.fork(), KaldiMetadata())
    if not network.tagged("output"):
        raise InputError(f"{path}: has no output-node.")
    return network


class _NoDraws:
    def normal(self, size: tuple[int, ...]) -> np.ndarray:
        return placeholder(size)


class _ComponentReader:
    def __init__(self, directory: Path, rngs: nnx.Rngs, generator: np.random.Generator | _NoDraws):
        self.directory, self.rngs, self.generator = directory, rngs, generator

    def read(self, line: Line, nested: bool = False) -> FileComponent:
        type_name = line.take("type")
        if type_name not in TYPES or (nested and type_name == "CompositeComponent"):
            raise line.error(f"{type_name} is not a supported type of component here.")
        fields = {field.key: field for field in TYPES[type_name].fields if field.key}
        values: Values = {"generator": self.generator}
        for key in [key for key in line.values if key in fields]:
            values[fields[key].name] = self._value(line, key, fields[key].codec)
        if "components" in values:
            texts = (line.take(f"component{n + 1}") for n in range(values["components"]))
            values["components"] = [self.read(Line(text, line.source), True) for text in texts]
        line.finish(fields)
        if values.get("param_stddev", 0) < 0:
            del values["param_stddev"]
        try:
            return make_component(type_name, values, self.rngs)
        except KeyError as error:
            keys = (key for key, field in fields.items() if field.name == error.args[0])
            raise line.error(f"{next(keys, error.args[0])}= is missing.") from None
        except (ValueError, TypeError) as error:
            raise line.error(f"{type_name}: {error}") from error

    def _value(self, line: Line, key: str, codec: Codec) -> Any:
        value = line.take(key, codec.parse)
        if not isinstance(value, Path):
            return value
        try:
            with open_input(find_file(value, self.directory)) as reader:
                return codec.read(reader)
        except InputError as error:
            raise line.error(str(error)) from error
