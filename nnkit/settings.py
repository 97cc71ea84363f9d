"""The base of every validated group of settings, in configs and in model files."""

import difflib
import reprlib
from collections.abc import Iterator
from typing import Any, Self

import pydantic

from nnkit.errors import InputError, raise_problems


class Settings(pydantic.BaseModel):
    """Immutable, and strict about unknown keys, since those are usually typos."""

    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _empty_section(cls, values: Any) -> Any:
        """A section whose lines are all commented out has its defaults."""
        return {} if values is None else values

    @classmethod
    def parse(cls, values: Any, source: object) -> Self:
        """Validates `values`, or raises an `InputError` that names `source` and each bad key."""
        if not isinstance(values, dict):
            raise InputError(f"{source}: expected 'key: value' settings.")
        try:
            return cls.model_validate(values)
        except pydantic.ValidationError as error:
            raise_problems([f"{source}: {problem}" for problem in cls._describe(error)])
            raise

    @classmethod
    def _describe(cls, error: pydantic.ValidationError) -> Iterator[str]:
        for problem in error.errors():
            path = [str(part) for part in problem["loc"]]
            key, message = ".".join(path), problem["msg"].removeprefix("Value error, ")
            if problem["type"] == "extra_forbidden":
                known = list(cls._section(path[:-1]).model_fields)
                close = difflib.get_close_matches(path[-1], known, n=1)
                hint = f"did you mean {close[0]!r}?" if close else f"known: {', '.join(known)}."
                yield f"{key} is not a setting; {hint}"
            elif problem["type"] == "missing":
                yield f"{key} is missing."
            elif problem["type"] == "model_type":
                found = reprlib.repr(problem["input"])
                yield f"{key} is {found}, expected 'key: value', with a space after the colon."
            elif problem["type"] == "value_error":
                yield f"{key}: {message}" if key else message
            else:
                yield f"{key} is {reprlib.repr(problem['input'])}. {message}."

    @classmethod
    def _section(cls, path: list[str]) -> Any:
        section: Any = cls
        for name in path:
            section = section.model_fields[name].annotation
        return section
