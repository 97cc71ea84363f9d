"""Reading YAML as people type it."""

from pathlib import Path
from typing import Any

import yaml

from nnkit.errors import InputError
from nnkit.files import read_text

MAX_CONFIG_BYTES = 1 << 20


def read_yaml(path: Path) -> Any:
    """Every scalar but null is left as a string, for its user to validate."""
    if path.is_file() and path.stat().st_size > MAX_CONFIG_BYTES:
        raise InputError(f"{path}: larger than {MAX_CONFIG_BYTES} bytes, so not a config.")
    return parse_yaml(read_text(path), path)


def parse_yaml(text: str, path: Path | str) -> Any:
    """A no-break space, as in text copied from a page, is a space."""
    try:
        return yaml.load(text.replace("\xa0", " "), _ConfigLoader)
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = "; use spaces, not tabs" if r"'\t'" in str(error.problem) else ""
        raise InputError(f"{path}{line}: not valid YAML: {error.problem}{hint}.") from error
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid YAML: {str(error).splitlines()[0]}.") from error


class _ConfigLoader(yaml.SafeLoader):
    """Refuses a repeated key, and leaves scalars to pydantic: YAML 1.1 reads 010 as 8."""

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


for _tag in ("bool", "int", "float", "timestamp"):
    _ConfigLoader.add_constructor(f"tag:yaml.org,2002:{_tag}", _ConfigLoader.construct_yaml_str)
