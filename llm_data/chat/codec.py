"""Text to ids and back, for fragments that continue a row.

A tokenizer treats the start of its input specially: SentencePiece adds a space there, and takes one away
when decoding. So a fragment is converted behind an anchor, whose share of the result is then dropped.

Text that must not become a special token is escaped by putting ``BREAK`` inside it. No token spans a
``BREAK``, and it has no ids of its own.
"""

import copy
import functools
import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import starmap
from typing import Any, NamedTuple

# Letters and digits, so that it passes unchanged through a template's JSON or HTML escaping.
BREAK = "7qzbreak4vxk9"
# Whatever a fragment starts with, at least one of these does not merge with it.
_ANCHORS = ("0", "a", "|", "\n")
_Spans = list[tuple[int, int]]


class Encoded(NamedTuple):
    ids: list[int]
    span: Callable[[int], tuple[int, int]]
    """The characters of the token at an index. The bytes of one character share a span."""

    def around(self, position: int) -> tuple[int, int, int]:
        """How many tokens start before ``position``, and the span of one that crosses it, or an empty one."""
        index = bisect_left(range(len(self.ids)), (position, 0), key=self.span)
        start, stop = self.span(index - 1) if index else (0, 0)
        return (index, start, stop) if stop > position else (index, position, position)

    def splits(self, position: int) -> bool:
        return self.around(position)[2] > position


class Escaper:
    """Keeps the text of some tokens from being read as those tokens."""

    def __init__(self, tokens: Iterable[str]) -> None:
        self.tokens = frozenset(tokens)
        rests: dict[str, list[str]] = {}
        for token in sorted(self.tokens):
            if len(token) > 1 and not token.isspace():
                rests.setdefault(token[0], []).append(re.escape(token[1:]))
        # Only the first character is consumed, so a token that starts inside another is caught too.
        options = [f"{re.escape(first)}(?={'|'.join(rest)})" for first, rest in rests.items()]
        self._escape = functools.partial(re.compile("|".join(options) or "(?!)").sub, lambda m: m[0] + BREAK)

    def __call__(self, value: Any) -> Any:
        """Escape a string, or every string in a JSON value."""
        escape = self._escape
        if isinstance(value, str):
            return escape(value)
        if isinstance(value, dict):  # strings are most of the items, and skip the recursion
            return {escape(k): escape(v) if type(v) is str else self(v) for k, v in value.items()}
        return [self(item) for item in value] if isinstance(value, list) else value


def unescape(text: str) -> str:
    return text.replace(BREAK, "")


class Codec:
    """A tokenizer's vocabulary, without its settings for padding, truncation and added BOS or EOS."""

    def __init__(self, backend: Any) -> None:
        # A copy, because transformers leaves each call's truncation and padding set on the original.
        self._backend = copy.deepcopy(backend)
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.post_processor = None
        self._backend.encode_special_tokens = False
        tokens = self._backend.get_added_tokens_decoder()
        self.added: dict[int, str] = {index: token.content for index, token in tokens.items()}
        self.special: dict[int, str] = {index: self.added[index] for index in tokens if tokens[index].special}
        self.escape = Escaper(self.special.values())
        # A SentencePiece decoder would turn the low block in such a tag into a space.
        self._tags = {
            i for i, token in self.added.items() if token.startswith(("<", "[")) and "\u2581" in token
        }
        self._anchors = [(anchor, ids) for anchor in _ANCHORS if (ids := self._backend.encode(anchor).ids)]
        self._head: list[int] = self._anchors[0][1] if self._anchors else []
        self._head_text: str = self._backend.decode(self._head, skip_special_tokens=False)

    def encode(self, text: str, previous: int | None, cuts: Sequence[int] = ()) -> Encoded:
        """The ids of ``text`` after the token ``previous``, or at the start of a row.

        They are those that the tokenizer gives the whole text, unless a token would span one of ``cuts``.
        """
        gaps = [match.span() for match in re.finditer(BREAK, text)] if BREAK in text else []
        if not gaps and not cuts and text:
            ids, spans = self._encode_after(text, previous, 0)
            return Encoded(ids, spans.__getitem__)
        while True:
            encoded = self._encode_between(text, previous, sorted(gaps))
            spanned = [(cut, cut) for cut in cuts if encoded.splits(cut)]
            if not spanned:
                return encoded
            gaps += spanned

    def encode_rows(self, rows: Sequence[tuple[str, Sequence[int]]]) -> Iterator[Encoded]:
        """``encode`` for many pairs of a row's text and its cuts. The tokenizer has run when this returns."""
        encodings = iter(self._backend.encode_batch([text for text, _ in rows if BREAK not in text]))

        def checked(text: str, cuts: Sequence[int]) -> Encoded:
            if BREAK not in text:
                encoding = next(encodings)
                if not any(map((encoded := Encoded(encoding.ids, encoding.token_to_chars)).splits, cuts)):
                    return encoded
            return self.encode(text, None, cuts)

        return starmap(checked, rows)

    def decode(self, ids: Sequence[int]) -> str:
        """The text of ids in the middle of a row. Special tokens spelled out in plain ones come escaped."""
        text = self._decode(ids)
        if self.escape(text) == text and not (self._tags and self._tags.intersection(ids)):
            return text
        parts, start = [], 0
        for index, token in enumerate(ids):
            if token in self.special or token in self._tags:
                parts += [self.escape(self._decode(ids[start:index])), self.added[token]]
                start = index + 1
        return "".join(parts) + str(self.escape(self._decode(ids[start:])))

    def _decode(self, ids: Sequence[int]) -> str:
        text: str = self._backend.decode([*self._head, *ids], skip_special_tokens=False)
        return text.removeprefix(self._head_text)

    def _encode_between(self, text: str, previous: int | None, gaps: _Spans) -> Encoded:
        ids: list[int] = []
        spans: _Spans = []
        start = 0
        for stop, resume in [*gaps, (len(text), len(text))]:
            if stop > start:
                more, theirs = self._encode_after(text[start:stop], ids[-1] if ids else previous, start)
                ids += more
                spans += theirs
            start = resume
        return Encoded(ids, spans.__getitem__)

    def _encode_after(self, text: str, previous: int | None, position: int) -> tuple[list[int], _Spans]:
        anchors = [("", [])] if previous is None else self._anchors
        if previous in self.added:  # It never merges, and it may swallow the space that follows it.
            anchors = [(self.added[previous], [previous]), *anchors]
        for anchor, head in anchors:
            encoding = self._backend.encode(anchor + text)
            ids, skip, shift = encoding.ids, len(head), position - len(anchor)
            if ids[:skip] == head:
                spans = encoding.offsets[skip:]
                return ids[skip:], [(a + shift, b + shift) for a, b in spans] if shift else spans
        return self._encode_after(text, None, position)
