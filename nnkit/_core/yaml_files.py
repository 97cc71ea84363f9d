"""Reading YAML configs, with errors that name the file and line."""

import math
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from nnkit._core.errors import InputError
from nnkit._core.files import read_text
from nnkit._core.settings import UnquotedNone

MAX_CONFIG_BYTES = 1 << 20


def read_yaml(path: Path) -> Any:
    """Reads a config. Every scalar but null stays a string, for `Settings` to validate."""
    is_large = path.is_file() and path.stat().st_size > MAX_CONFIG_BYTES
    if is_large or len(text := read_text(path)) > MAX_CONFIG_BYTES:
        raise InputError(f"{path}: larger than {MAX_CONFIG_BYTES} bytes, so not a config.")
    return parse_yaml(text, path)


def parse_yaml(text: str, path: Path | str) -> Any:
    """Parses a config's text. A no-break space, as in text copied from a page, is a space."""
    try:
        return yaml.load(text.replace("\xa0", " "), _ConfigLoader)
    except _ExpansionError as error:
        raise InputError(f"{path}: {error}") from error
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = "; use spaces, not tabs" if r"'\t'" in str(error.problem) else ""
        raise InputError(f"{path}{line}: not valid YAML: {error.problem}{hint}.") from error
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid YAML: {str(error).splitlines()[0]}.") from error


class _ExpansionError(Exception):
    """The YAML is valid, but too large once its aliases are expanded."""


class _ConfigLoader(yaml.SafeLoader):
    """Refuses a repeated key, and leaves scalars to pydantic: YAML 1.1 reads 010 as 8."""

    def construct_document(self, node: yaml.Node) -> Any:
        _expanded_size(node, {})
        return super().construct_document(node)

    def construct_string(self, node: yaml.ScalarNode) -> str:
        text = self.construct_yaml_str(node)
        return UnquotedNone(text) if node.style is None and text.lower() == "none" else text

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        None, None, f"{key.value} is repeated", key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)


for _tag in ("bool", "int", "float", "timestamp", "str"):
    _ConfigLoader.add_constructor(f"tag:yaml.org,2002:{_tag}", _ConfigLoader.construct_string)


def _expanded_size(node: yaml.Node, sizes: dict[yaml.Node, float]) -> float:
    """Returns the fewest characters that the node would take with each alias written out."""
    if isinstance(node, yaml.ScalarNode):
        return 1 + len(node.value)
    if node not in sizes:
        # Until it is known, which an alias inside the node itself never lets it be.
        sizes[node] = math.inf
        children = chain(*node.value) if isinstance(node, yaml.MappingNode) else node.value
        sizes[node] = 1 + sum(_expanded_size(child, sizes) for child in children)
    if sizes[node] > MAX_CONFIG_BYTES:
        raise _ExpansionError(
            f"its aliases are nested too deeply, or used too often: written out, the value at line "
            f"{node.start_mark.line + 1} would be larger than {MAX_CONFIG_BYTES} bytes."
        )
    return sizes[node]
