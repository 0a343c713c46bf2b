"""A vLLM server, through its token-in, token-out route and its routes for training."""

import asyncio
import base64
import io
from pathlib import Path
from typing import Any

import numpy as np

from llm_data.extras import require
from llm_envs.policies.vllm.connection import GENERATE, Connection, NotFound
from llm_envs.policies.vllm.engine import (
    ADAPTER_NAME,
    CACHE_KEPT,
    FRESH_LABEL,
    INTERRUPTED,
    NO_ROOM,
    Completion,
    EngineInfo,
)
from llm_envs.policies.vllm.prompts import EnginePrompt
from llm_envs.policies.vllm.transfer import Transfer
from llm_envs.policies.vllm.versions import require_checked
from llm_envs.policies.weight_stream import WeightStream
from llm_envs.threads.loop import run

_ADVICE = (
    "Start vLLM with VLLM_SERVER_DEV_MODE=1 and --enable-scale-out. "
    "Adapters also need VLLM_ALLOW_RUNTIME_LORA_UPDATING=1."
)


class ServerEngine:
    def __init__(
        self, url: str, timeout: float, api_key: str | None, transfer: Any, model: str | None
    ) -> None:
        self._server = Connection(url, api_key, _ADVICE)
        self._model = model
        self._transfer = Transfer(transfer, self._transfer_client(timeout)) if transfer else None
        self.info = run(self._describe(timeout))

    @property
    def takes_tensors(self) -> bool:
        return self._transfer is not None

    def hf_config(self) -> dict[str, Any]:
        """The server does not tell its config, only where it found it."""
        try:
            config, _ = require("transformers", "vllm-client").PreTrainedConfig.get_config_dict(self._model)
        except OSError as error:
            error.add_note("Weights are checked against the model's config. model= says where to find it.")
            raise
        return dict(config)

    async def sample(self, prompt: EnginePrompt, params: dict[str, Any], adapted: bool) -> Completion:
        model = ADAPTER_NAME if adapted else None
        try:
            answer = await self._server.post(
                GENERATE, **await prompt.for_server(), sampling_params=params, model=model
            )
        except NotFound:
            if adapted and await self.label() == FRESH_LABEL:
                return INTERRUPTED  # The adapter went with a restart.
            raise
        return _completion(answer)

    async def label(self) -> str:
        return str((await self._server.request("GET", "/weight_info"))["weight_version"])

    async def pause(self) -> None:
        # A reload may borrow the memory of the cleared cache.
        await self._server.post("/pause?mode=keep&clear_cache=true")

    async def load_tensors(self, stream: WeightStream) -> None:
        assert self._transfer is not None
        if await self.label() == FRESH_LABEL:
            await asyncio.to_thread(self._transfer.leave)
        await asyncio.to_thread(self._transfer.send, stream)

    async def assist(self, stream: WeightStream) -> None:
        assert self._transfer is not None
        await asyncio.to_thread(self._transfer.send, stream, leads=False)

    async def load_folder(self, folder: Path) -> None:
        try:
            await self._server.post(
                "/collective_rpc", method="reload_weights", kwargs={"weights_path": str(folder)}
            )
        except RuntimeError as error:
            error.add_note(f"The server must be able to read {folder}. weights_folder= chooses that place.")
            raise

    async def load_adapter(self, folder: Path) -> None:
        await self._server.post(
            "/v1/load_lora_adapter", lora_name=ADAPTER_NAME, lora_path=str(folder), load_inplace=True
        )

    async def resume(self, label: str) -> None:
        answer = await self._server.post(
            "/reset_prefix_cache?reset_running_requests=true&reset_external=true"
        )
        if not answer["success"]:
            raise ConnectionError(CACHE_KEPT)
        await self._server.post("/update_weight_version", new_version=label)
        await self._server.post("/resume")

    async def interrupt(self) -> None:
        await self._server.post("/pause?mode=abort")

    def _transfer_client(self, timeout: float) -> Any:
        """vLLM's client, on our connection, so that it sends the API key and its failures are retried."""

        def post(path: str, body: Any = None) -> Any:  # vLLM calls it from threads that run no event loop.
            try:
                return asyncio.run(asyncio.wait_for(self._server.request("POST", f"/{path}", body), timeout))
            except TimeoutError:
                raise ConnectionError(f"No answer from {self._server.url}/{path}") from None

        client = require("vllm.distributed.weight_transfer", "vllm").HTTPVLLMWeightSyncClient(
            self._server.url
        )
        client._post = post
        return client

    async def _describe(self, timeout: float) -> EngineInfo:
        try:
            async with asyncio.timeout(timeout):
                version = (await self._server.request("GET", "/version"))["version"]
                require_checked(version, f"The vLLM server at {self._server.url}")
                config = (await self._server.request("GET", "/server_info?config_format=json"))["vllm_config"]
                label = await self.label()
        except TimeoutError:
            raise TimeoutError(
                f"The vLLM server at {self._server.url} did not answer in {timeout:g} s"
            ) from None
        model, cache = config["model_config"], config["cache_config"]
        if self._transfer and cache["gpu_memory_utilization"] is None and cache["enable_extensible_kv_cache"]:
            raise ValueError(NO_ROOM.format("the buffers of transfer="))
        self._model = self._model or model["hf_config_path"] or model["model"]
        return EngineInfo(
            identity=config["instance_id"],
            context_length=model["max_model_len"],
            log_probs_mode=model["logprobs_mode"],
            has_lora=config["lora_config"] is not None,
            label=label,
            reads_images=model["multimodal_config"] is not None,
            returns_support=model["return_sampling_mask"],
            returns_routes=config["aux_output_config"]["enable_return_routed_experts"],
        )


def _completion(answer: dict[str, Any]) -> Completion:
    choice = answer["choices"][0]
    spans, routes = choice["weight_versions"] or (), choice["routed_experts"]
    return Completion(
        ids=choice["token_ids"],
        log_probs=[token["logprob"] for token in choice["logprobs"]["content"]],
        labels=[span["version"] for span in spans for _ in range(span["start"], span["end"])],
        finish_reason=choice["finish_reason"],
        prompt_ids=answer["prompt_token_ids"],
        support=choice["sampling_mask"],
        routes=None if routes is None else np.load(io.BytesIO(base64.b64decode(routes)), allow_pickle=False),
    )
