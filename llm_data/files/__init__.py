"""Users' files: conversations in, trajectories in and out."""

from llm_data.files.chats import ChatFileError, read_chats
from llm_data.files.forms import Chat

__all__ = ["Chat", "ChatFileError", "read_chats"]
