"""The tokens that give a chat its shape, read from a tokenizer and its own template."""

from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from llm_data.extras import require

_QUESTION = [{"role": "user", "content": "Why?"}]
_ANSWER = "Because"


@dataclass(frozen=True)
class Markers:
    """Ids are -1 where the tokenizer has no such token.

    Attributes:
        stops: the tokens that end a reply.
        header: the tokens that open an assistant's turn, if one of them is special; else empty.
    """

    bos: int
    pad: int
    stops: list[int]
    header: list[int]


def read_markers(tokenizer: Any) -> Markers:
    bos, eos, pad = (
        -1 if token is None else token
        for token in (tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id)
    )
    special = set(tokenizer.added_tokens_decoder) - {tokenizer.unk_token_id}
    header, closer = (tokenizer.encode(text, add_special_tokens=False) for text in _around_a_reply(tokenizer))
    closers = [token for token in closer if token in special and tokenizer.decode([token]).strip()]
    header = header[next((i for i, token in enumerate(header) if token in special), len(header)) :]
    return Markers(bos, eos if pad == -1 else pad, [eos, *closers[:1]], header)


def _around_a_reply(tokenizer: Any) -> tuple[str, str]:
    """The text that the template puts before every reply, and after one."""
    if not tokenizer.chat_template:
        return "", ""
    answer = {"role": "assistant", "content": _ANSWER}
    try:
        bare = tokenizer.apply_chat_template(_QUESTION, tokenize=False)
        prompt = tokenizer.apply_chat_template(_QUESTION, tokenize=False, add_generation_prompt=True)
        whole = tokenizer.apply_chat_template([*_QUESTION, answer], tokenize=False)
    except require("jinja2", "transformers").TemplateError:  # it insists on some other shape of chat
        return "", ""
    # Past the text that both share, a reasoning template may open a tag that other rows train on.
    return prompt[_shared(bare, prompt) : _shared(prompt, whole)], whole.rpartition(_ANSWER)[2]


def _shared(one: str, other: str) -> int:
    """The length of the common prefix."""
    return sum(1 for _ in takewhile(bool, map(str.__eq__, one, other)))
