"""A transformers reward model as a reward."""

import threading
from typing import Any

import torch

from llm_data.chat.finished import whole_chat_ids
from llm_data.chat.messages import Message
from llm_envs.rewards.rubric import GroupReward


class RewardModel(GroupReward):
    """The one logit of a sequence classifier, on each conversation in its own chat template.

    It is a ``GroupReward``, whose part is named "RewardModel".

    Args:
        model: a transformers sequence classifier, in eval mode and on the device where it should run.
        tokenizer: the classifier's own tokenizer.
        weight: multiplies the logit in the episode's total.
        max_tokens: a group goes through the model in batches of at most this size, padding included.
    """

    def __init__(self, model: Any, tokenizer: Any, *, weight: float = 1.0, max_tokens: int = 8192) -> None:
        if model.config.num_labels != 1:
            raise ValueError(f"A reward model has one output, but this has {model.config.num_labels} labels")
        if model.training:
            raise ValueError(
                "The reward model is in training mode, so dropout would add noise. Call model.eval()."
            )
        super().__init__(_Classifier(model, tokenizer, max_tokens), weight=weight)


class _Classifier:
    # One forward at a time bounds the memory. The lock is the class's, so that instances can be pickled.
    _lock = threading.Lock()

    def __init__(self, model: Any, tokenizer: Any, max_tokens: int) -> None:
        self.__name__ = "RewardModel"
        self._model, self._tokenizer, self._max_tokens = model, tokenizer, max_tokens

    def __call__(self, conversations: list[list[Message]], infos: list[dict[str, Any]]) -> list[float]:
        rows = [torch.tensor(whole_chat_ids(messages, self._tokenizer)) for messages in conversations]
        # A classifier finds a row's end by its pad id, so one that has none takes a row at a time.
        pad_id = self._model.config.get_text_config().pad_token_id
        size = 1 if pad_id is None else max(1, self._max_tokens // max(map(len, rows)))
        with self._lock, torch.inference_mode():
            logits = [self._logits(rows[at : at + size], pad_id or 0) for at in range(0, len(rows), size)]
        return torch.cat(logits).tolist()

    def _logits(self, rows: list[torch.Tensor], pad_id: int) -> torch.Tensor:
        ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=pad_id)
        mask = torch.arange(ids.shape[1]) < torch.tensor([len(row) for row in rows])[:, None]
        device = self._model.device
        logits: torch.Tensor = self._model(
            input_ids=ids.to(device), attention_mask=mask.long().to(device)
        ).logits
        return logits[:, 0].float()
