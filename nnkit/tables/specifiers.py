"""Table specifiers, such as `ark,s,cs:feats.ark` and `ark,scp:feats.ark,feats.scp`."""

from typing import NamedTuple

from nnkit._core.errors import InputError

_READ_OPTIONS = ("b", "t", "o", "no", "p", "np", "s", "ns", "cs", "ncs", "bg")
_WRITE_OPTIONS = ("b", "t", "f", "nf", "p")
_CANCELS = {"no": "o", "np": "p", "ns": "s", "ncs": "cs", "nf": "f", "b": "t"}


class Specifier(NamedTuple):
    """The files of a table; only one that is written can have both."""

    archive: str | None
    script: str | None
    options: frozenset[str]


def parse_specifier(specifier: str, *, write: bool = False) -> Specifier:
    prefix, _, name = specifier.partition(":")
    words, name = [word.strip() for word in prefix.split(",")], name.strip()
    forms = [word for word in words if word in ("ark", "scp")]
    both = write and forms == ["ark", "scp"]
    names = name.split(",", 1) if both else [name]
    if not all(names) or len(names) != len(forms):
        examples = "ark:FILE, ark,t:FILE or ark,scp:FILE,FILE" if write else "ark:FILE or scp:FILE"
        raise InputError(f"{specifier!r} does not name a table; expected {examples}.")
    known, options = _WRITE_OPTIONS if write else _READ_OPTIONS, set[str]()
    for word in words:
        if word not in (*known, *forms):
            raise InputError(f"{specifier}: {word!r} is not an option; known: {', '.join(known)}.")
        options = options - {_CANCELS.get(word)} | {word}
    files = dict(zip(forms, names, strict=True))
    return Specifier(files.get("ark"), files.get("scp"), frozenset(options))
