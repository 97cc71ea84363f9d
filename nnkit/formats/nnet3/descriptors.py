"""Reading a descriptor, such as `Append(Offset(a, -1), b)`, into nodes."""

import re
from collections.abc import Callable
from typing import Any

from nnkit.graph import Draft, ops

MAX_NESTING = 64
_OF_SEVERAL = "Append", "Sum", "Switch", "Failover"
KEYWORDS = (*_OF_SEVERAL, "IfDefined", "Offset", "Scale", "Const", "Round", "ReplaceIndex")
_TOKEN = re.compile(r"[(),]|[^\s(),]+")


class Descriptors:
    """Adds nodes named `owner#1` and so on. Equal expressions share them, in any descriptor."""

    def __init__(self, draft: Draft):
        self.draft = draft
        self._shared: dict[tuple[ops.Op, tuple[str, ...]], str] = {}
        self._owner, self._count, self._tokens = "", 0, list[str]()

    def add(self, text: str, owner: str) -> str:
        """Returns the node that has the descriptor's value."""
        self._owner, self._count, self._tokens = owner, 0, ["", *reversed(_TOKEN.findall(text))]
        terms = self._terms(0)
        self._expect("")
        return terms[0] if len(terms) == 1 else self._node(ops.Append(), *terms)

    def drop_unread(self) -> None:
        read = {name for node in self.draft.nodes.values() for name in node.inputs}
        for name in set(self._shared.values()) - read:
            del self.draft.nodes[name]

    def _terms(self, depth: int) -> list[str]:
        """As in Kaldi, an `Append` is moved outside whatever surrounds it."""
        word = self._next(str, "a node or a descriptor")
        if word not in KEYWORDS:
            return [word]
        if depth > MAX_NESTING:
            raise ValueError("it is nested too deeply")
        self._expect("(")
        terms = self._applied(word, depth + 1)
        self._expect(")")
        return terms

    def _applied(self, word: str, depth: int) -> list[str]:
        if word == "Const":
            return [self._node(ops.Constant(self._next(float, "a number"), self._after_comma(int)))]
        factor = self._next(float, "a number") if word == "Scale" else 1.0
        if word == "Scale":
            self._expect(",")
        operands = [self._terms(depth)]
        while word in _OF_SEVERAL and self._accept(","):
            operands.append(self._terms(depth))
        if word == "Append":
            return [term for operand in operands for term in operand]
        if len(set(map(len, operands))) > 1:
            raise ValueError(f"the inputs of {word} append different numbers of terms")
        op = ops.Scale(factor) if word == "Scale" else self._op(word)
        if op in (ops.Identity(), ops.Offset(0)):
            return operands[0]
        return [self._node(op, *inputs) for inputs in zip(*operands, strict=True)]

    def _op(self, word: str) -> ops.Op:
        if word == "Round":
            return ops.Round(self._after_comma(int))
        if word == "Offset":
            shift = self._after_comma(int)
            if self._accept(",") and self._next(int, "an integer"):
                raise ValueError("nnkit has no x index to offset")
            return ops.Offset(shift)
        if word == "ReplaceIndex":
            index, value = self._after_comma(str), self._after_comma(int)
            if index != "t" and (index, value) != ("x", 0):
                raise ValueError(f"nnkit has no {index} index to replace")
            return ops.At(value) if index == "t" else ops.Identity()
        return ops.OPS[word]()

    def _node(self, op: ops.Op, *inputs: str) -> str:
        first = self.draft.nodes.get(inputs[0]) if inputs else None
        if isinstance(op, ops.IfDefined | ops.Failover) and first and first.op == ops.Switch():
            # Kaldi asks only whether the input that is chosen is defined.
            return self._node(
                first.op, *(self._node(op, each, *inputs[1:]) for each in first.inputs)
            )
        if (op, inputs) not in self._shared:
            self._count += 1
            name = self.draft.unused(f"{self._owner}#{self._count}")
            self._shared[op, inputs] = self.draft.add(name, op, inputs)
        return self._shared[op, inputs]

    def _next(self, parse: Callable[[str], Any], expected: str) -> Any:
        try:
            if self._tokens[-1] not in ("", "(", ")", ","):
                value = parse(self._tokens[-1])
                self._tokens.pop()
                return value
        except ValueError:
            pass
        raise self._error(expected)

    def _after_comma(self, parse: Callable[[str], Any]) -> Any:
        self._expect(",")
        return self._next(parse, "an integer" if parse is int else "t")

    def _accept(self, token: str) -> bool:
        found = self._tokens[-1] == token
        if found and token:
            self._tokens.pop()
        return found

    def _expect(self, token: str) -> None:
        if not self._accept(token):
            raise self._error(repr(token) if token else "its end")

    def _error(self, expected: str) -> ValueError:
        found = repr(self._tokens[-1]) if self._tokens[-1] else "its end"
        return ValueError(f"expected {expected}, found {found}")
