"""The base of every validated group of settings, in configs and in model files."""

import dataclasses
import difflib
import reprlib
from collections.abc import Iterator
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Self, Union, get_args, get_origin, get_type_hints

import pydantic

from nnkit._core.errors import InputError, raise_problems


class UnquotedNone(str):
    """YAML's `none`, without quotes. It is null where a setting may be, and otherwise a word."""


class Settings(pydantic.BaseModel):
    """A group of settings. It is immutable, and refuses unknown keys, which are usually typos."""

    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _fill_nulls(cls, values: Any) -> Any:
        """A section whose lines are all commented out has its defaults, as has one that is none."""
        if _is_none(values):
            return {}
        if not isinstance(values, dict):
            return values
        fields = {each.alias or name: each for name, each in cls.model_fields.items()}
        empty = {key: each.default for key, each in fields.items() if each.default in ("", ())}
        given = {
            key: empty[key] if key in empty and _is_none(v) else v for key, v in values.items()
        }
        return _with_nulls(given, {key: each.annotation for key, each in fields.items()})

    @classmethod
    def parse(cls, values: Any, source: object) -> Self:
        """Validates settings that a user has written, and returns them as an instance.

        Args:
            values: A dict of the settings by name, with a dict for each section.
            source: Where they come from, such as a file's path, to start each line of an error.

        Returns:
            The settings, with defaults for those that `values` leaves out.

        Raises:
            InputError: If a setting is unknown, missing or invalid. It names each such setting.
        """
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
            elif _is_none(problem["input"]) and problem["type"] != "value_error":
                yield (
                    f"{key} cannot be none or null; leave it out, or give it a value. "
                    f"{message.partition(', unable')[0]}."
                )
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


def _is_none(value: Any) -> bool:
    return value is None or isinstance(value, UnquotedNone)


def _with_nulls(values: dict[str, Any], annotations: dict[str, Any]) -> dict[str, Any]:
    return {key: _resolve_none(value, annotations.get(key)) for key, value in values.items()}


def _resolve_none(value: Any, annotation: Any) -> Any:
    """Decides what `none` means here, also inside a dataclass, which has no validator to do so."""
    if not isinstance(value, UnquotedNone | dict):
        return value
    choices = _choices(annotation)
    sections = [*filter(dataclasses.is_dataclass, choices)]
    if isinstance(value, dict):
        return _with_nulls(value, get_type_hints(sections[0])) if sections else value
    if NoneType in choices and value not in choices:
        return None
    return {} if sections == choices else value


def _choices(annotation: Any) -> list[Any]:
    """Returns the types of a union, and the values of its literals."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _choices(arguments[0])
    if origin in (Union, UnionType, Literal):
        return [choice for each in arguments for choice in _choices(each)]
    return [annotation]
