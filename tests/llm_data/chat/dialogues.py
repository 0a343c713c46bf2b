"""Tokenizers, conversations and a plain reference for the chat tests."""

import functools
import importlib.util
import json
import os
import re
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
FORGETFUL = CHATML.replace("m.content", "m.content.split('</think>')[-1]")
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "weather",
            "description": "The weather in a city.",
            "parameters": {
                "type": "object",
                "properties": {
                    "city": {"type": "string", "description": "Where."},
                    "days": {"type": "integer", "description": "How far ahead."},
                },
                "required": ["city"],
            },
        },
    }
]

_TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
_MARKERS = re.compile(
    r"<[|\uff5c][\w\u2581\"]+[|\uff5c]?>|<\w+\|>|<(?:start|end)_of_turn>|<sop>|\[/?[A-Z_]{4,}\]|\[gMASK\]"
)
_CORPUS = ["Hello there, what is the weather in Paris? It is sunny.\n\nThe user and the assistant think."] * 2


def real_templates():
    """The shared templates, and those that TRL ships, by name. Either set may be absent."""
    shared = Path(os.environ.get("LLM_DATA_TEST_DATA", "absent")) / "chat_templates"
    trl = importlib.util.find_spec("trl")
    found = {path.stem: path for path in sorted(shared.glob("*.jinja"))}
    if trl:
        paths = sorted((Path(trl.origin).parent / "chat_templates").glob("*.jinja"))
        found |= {f"trl-{path.stem}": path for path in paths if not re.search(r"_training|_v\d", path.stem)}
    names = {}
    for name, path in found.items():
        names.setdefault(path.read_text(), name)
    return {name: text for text, name in names.items()}


@functools.cache
def _vocabulary(style):
    if style == "bytes":
        backend = Tokenizer(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        backend.train_from_iterator(
            _CORPUS, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False)
        )
        return backend.to_str()
    backend = Tokenizer(models.BPE(byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.train_from_iterator(_CORPUS, trainers.BpeTrainer(show_progress=False))
    if style == "legacy":  # adds a space after every special token too
        backend.pre_tokenizer = None
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    saved = json.loads(backend.to_str())
    vocabulary = saved["model"]["vocab"]
    vocabulary |= {f"<0x{byte:02X}>": len(vocabulary) + byte for byte in range(256)}
    return json.dumps(saved)


@functools.cache
def make_tokenizer(template=CHATML, style="bytes", markers=True):
    """A small, shared tokenizer. Its style is "bytes", or SentencePiece's "first" or "legacy"."""
    backend = Tokenizer.from_str(_vocabulary(style))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<BOS>", eos_token="<EOS>")
    if markers:
        tokenizer.add_special_tokens({"additional_special_tokens": sorted(set(_MARKERS.findall(template)))})
        tokenizer.add_tokens(_TAGS)
    tokenizer.chat_template, tokenizer.name_or_path = template, "the-test-model"
    return tokenizer


def encode(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


def spell(tokenizer, text):
    """Ids for ``text`` that tokenising it would not give: one character at a time, but for added tokens."""
    added = "|".join(map(re.escape, tokenizer.get_added_vocab()))
    units = tokenizer(re.findall(f"(?s){added}|.", text), add_special_tokens=False).input_ids
    return [token for unit in units for token in unit]


def render(tokenizer, messages, tools=None, prompt=True, **options):
    return tokenizer.apply_chat_template(
        messages, tools=tools, tokenize=False, add_generation_prompt=prompt, **options
    )


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def calling(number, **arguments):
    call = {
        "id": f"call0000{number}",
        "type": "function",
        "function": {"name": "weather", "arguments": arguments},
    }
    return assistant("", tool_calls=[call])


def result(number, content):
    return {"role": "tool", "name": "weather", "tool_call_id": f"call0000{number}", "content": content}


def trained_spans(batch):
    """For each run of the mask: the ids before it, its ids and its log-probs."""
    lists = batch.to_lists()
    for ids, mask, log_probs in zip(lists["ids"], lists["mask"], lists["log_probs"], strict=True):
        for run in re.finditer("1+", "".join("01"[bit] for bit in mask)):
            yield ids[: run.start()], ids[run.start() : run.end()], log_probs[run.start() : run.end()]
