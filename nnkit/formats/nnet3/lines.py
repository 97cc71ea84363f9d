"""The `kind key=value ...` lines of a config, which a model file has too."""

import difflib
import re
from collections.abc import Callable, Iterable
from typing import Any

from nnkit._core.errors import InputError

# A value runs up to the next key, so it may contain spaces.
_KEY = re.compile(r"(?:^|\s)([^\s=]+)=")
_QUOTED = re.compile(r"""(["'])(.*?)\1""")


class Line:
    """`source` is the file and line, for errors."""

    def __init__(self, text: str, source: str):
        self.source, self.values = source, dict[str, str]()
        key = _KEY.search(text)
        self.kind = text[: key.start() if key else None].strip()
        while key:
            quoted = _QUOTED.match(text, key.end())
            following = _KEY.search(text, quoted.end() if quoted else key.end())
            plain = text[key.end() : following.start() if following else None].strip()
            if quoted and plain != quoted[0]:
                raise self.error(f"{key[1]} has text after its closing quote.")
            # Kaldi's own recipes repeat keys, and it takes the first.
            self.values.setdefault(key[1], quoted[2] if quoted else plain)
            key = following

    def take(self, key: str, parse: Callable[[str], Any] = str, default: Any = ...) -> Any:
        if key not in self.values:
            if default is ...:
                raise self.error(f"{key}= is missing.")
            return default
        text = self.values.pop(key)
        try:
            return parse(text)
        except InputError:
            raise
        except ValueError as error:
            raise self.error(
                f"{key}={text[:60]} is not valid: {str(error).rstrip('.')}."
            ) from error

    def finish(self, known: Iterable[str] = ()) -> None:
        """All its keys have been taken."""
        for key in self.values:
            close = difflib.get_close_matches(key, known, n=1)
            raise self.error(
                f"{key} is not a setting" + (f"; did you mean {close[0]}?" if close else ".")
            )

    def error(self, message: str) -> InputError:
        return InputError(f"{self.source}: {message}")
