"""From a request's history to the dialogue that its reply is sampled on."""

from typing import Any, NamedTuple

from llm_data.chat.messages import Message
from llm_data.chat.reasoning import split_reasoning
from llm_envs.environments.dialogue import BranchingDialogue
from llm_envs.hashing import stable_hash
from llm_envs.serving.history import Node, digest, locate, with_call_ids
from llm_envs.serving.protocol import Cause, ChatRequest, ContextFull, Refusal
from llm_envs.serving.rules import Rules

# Text with more characters than this for each token of the context is refused without being tokenised.
_CHARS_PER_TOKEN = 32


class Context(NamedTuple):
    """A request's history, as the dialogue to sample from and its place in the tree of replies."""

    dialogue: BranchingDialogue
    parent: Node
    asked: list[Message]
    """The messages after the parent, but for the prefill."""
    prefill: Message | None
    digest: int


class Contexts:
    """One episode's trees of replies. ``salt`` makes its calls' ids differ from other episodes'."""

    def __init__(self, dialogue: BranchingDialogue, rules: Rules, salt: int) -> None:
        self._dialogue, self._rules, self._salt = dialogue, rules, salt
        self._roots: list[tuple[Any, Node]] = []

    def of(self, request: ChatRequest) -> Context:
        """Go on from the last reply that the history has kept, and render only what follows it."""
        messages, last = request.messages, request.messages[-1]
        may_be_prefill = last["role"] == "assistant" and "tool_calls" not in last
        history = messages[:-1] if may_be_prefill and request.prefill else messages
        length, _, parent = locate(self._root(request), history)
        new = messages[length:]
        shown = [_shown(message) for message in new]
        chars = _text_length(shown if parent.branch else [shown, request.tools])
        if chars > _CHARS_PER_TOKEN * self._dialogue.context_length:
            raise ContextFull(chars // 4, self._dialogue.context_length)
        try:
            if parent.branch is None:
                dialogue = self._open(request)
            else:
                dialogue = parent.branch.dialogue.branch()
                dialogue.add_messages(with_call_ids(new, parent, messages[length - 1]))
        except (TypeError, ValueError) as error:
            raise Refusal(Cause.INVALID, f"'messages' cannot be used. {error}", "messages") from None
        known: Node | None = parent
        while known is not None:  # The history shows that the client got these replies.
            known.is_lost, known = False, known.parent
        prefill = last if may_be_prefill and new else None
        return Context(dialogue, parent, new[:-1] if prefill else new, prefill, digest(parent.digest, new))

    def continued(self, request: ChatRequest) -> tuple[int, int]:
        """How many of the request's messages are known here, and how closely."""
        return locate(self._root(request), request.messages)[:2]

    def clear(self) -> None:
        """Break the cycles between parents and children, so that the memory is freed at once."""
        nodes, self._roots = [root for _, root in self._roots], []
        while nodes:
            node = nodes.pop()
            nodes += node.children
            node.children = []

    def _open(self, request: ChatRequest) -> BranchingDialogue:
        dialogue = self._dialogue.branch()
        options = self._rules.template_options(request, dialogue.template_options)
        is_opening = not options and all(message["role"] != "assistant" for message in request.messages)
        dialogue.open(request.messages, request.tools, None if is_opening else options)
        return dialogue

    def _root(self, request: ChatRequest) -> Node:
        key = request.tools, request.template_options
        if (root := next((root for known, root in self._roots if known == key), None)) is None:
            self._roots.append((key, root := Node(stable_hash(ascii(key), seed=self._salt))))
        return root


def _shown(message: Message) -> list[Any]:
    """What any template shows of a message. One may drop old reasoning."""
    content = message["content"]
    if message["role"] == "assistant" and isinstance(content, str):
        content = split_reasoning(content)[1]
    return [content, [call["function"] for call in message.get("tool_calls", ())]]


def _text_length(value: Any) -> int:
    if isinstance(value, dict):
        return 0 if value.get("type") == "image_url" else _text_length(list(value.values()))
    return sum(map(_text_length, value)) if isinstance(value, list) else len(str(value))
