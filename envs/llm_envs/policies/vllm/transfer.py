"""Send tensors from GPU to GPU with vLLM's own weight-transfer engines."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import torch

from llm_data.extras import require
from llm_envs.policies.peers import made_current
from llm_envs.policies.vllm.versions import require_vllm
from llm_envs.policies.weight_stream import WeightStream


class Transfer:
    """Joins vLLM's transfer group on first use.

    Args:
        init_info: vLLM's ``NCCLTrainerInitInfo`` or ``IPCTrainerInitInfo``.
        client: makes the engine's side of each step, as vLLM's ``VLLMWeightSyncClient`` describes.
    """

    def __init__(self, init_info: Any, client: Any) -> None:
        require_vllm()
        self._vllm = require("vllm.distributed.weight_transfer", "vllm")
        self._init_info, self._client = init_info, client
        self._sender: Any = None
        self._stream = WeightStream({})

    def send(self, stream: WeightStream, *, leads: bool = True) -> None:
        """Send the weights. A rank that does not lead its engine's update only takes part in the gathers."""
        self._stream = stream
        try:
            # vLLM sends from the calling thread's current GPU, which need not be the trainer's.
            with made_current(stream.device):
                if self._sender is None:
                    self._sender = self._vllm.WeightTransferTrainerFactory.trainer_init(
                        self._settings(leads), client=self._client, source=self._source()
                    )
                self._sender.send_weights()
        finally:
            self._stream = WeightStream({})

    def leave(self) -> None:
        """Forget the group, which a restarted engine is not part of."""
        sender, self._sender = self._sender, None
        if sender is not None:
            sender.shutdown()

    def _settings(self, leads: bool) -> Any:
        peers, info = self._stream.peers, self._init_info
        if peers.alone:
            return info
        # vLLM's rank 0 is whoever sends. Unless IPC packs its tensors, it holds them all at once.
        packed = {"packed": True} if info.backend == "ipc" else {}
        return dataclasses.replace(info, rank=0 if leads else peers.rank, **packed)

    def _source(self) -> Any:
        """The stream of each update, as a ``WeightSource``."""

        def describe(_: object) -> list[Any]:
            outline = self._stream.outline().items()
            return [self._vllm.ParamMeta(name, tensor.dtype, tuple(tensor.shape)) for name, tensor in outline]

        def read(_: object) -> Iterator[tuple[str, torch.Tensor]]:
            return iter(self._stream)

        members: dict[str, Any] = {"metadata": describe, "__iter__": read}
        if hasattr(self._vllm.WeightSource, "iter_full"):  # From vLLM 0.33
            members = {"metadata": functools.cached_property(describe), "iter_full": read, "iter_local": read}
        return type("StreamSource", (self._vllm.WeightSource,), members)()
