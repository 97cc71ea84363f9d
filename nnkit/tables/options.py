"""The values of options, as Kaldi's programs and its `.conf` files write them."""

_BOOLEANS = {"": True, "true": True, "t": True, "1": True, "false": False, "f": False, "0": False}


def parse_boolean(text: str) -> bool | None:
    """Reads the value of one of Kaldi's flags.

    Args:
        text: What follows `--flag=`, in any case. It is empty for a bare `--flag`, which is true.

    Returns:
        True for `true`, `t` or `1`, False for `false`, `f` or `0`, and None for any other word.
    """
    return _BOOLEANS.get(text.lower())
