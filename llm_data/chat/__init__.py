"""Conversations as token ids, exact on any chat template."""

from llm_data.chat.finished import tokenize_chats
from llm_data.chat.parsing import parse_reply
from llm_data.chat.template import ChatTemplateError
from llm_data.chat.transcript import Transcript

__all__ = ["ChatTemplateError", "Transcript", "parse_reply", "tokenize_chats"]
