"""Weights leave a sharded trainer a layer at a time, and ranks never wait for a gather that one skipped."""

import asyncio
import copy
import pickle
import weakref
from types import SimpleNamespace
from unittest import mock

import peft
import pytest
import torch
from safetensors.torch import load_file

from llm_envs.cluster import broadcast
from llm_envs.policies import weight_stream
from llm_envs.policies.adapters import merged_stream
from llm_envs.policies.outgoing import Outgoing
from llm_envs.policies.retry import Retry
from llm_envs.policies.vllm.engine import FRESH_LABEL, EngineInfo
from llm_envs.policies.vllm.updates import Updater
from tests.llm_envs.policies.tiny import tiny_model
from tests.ranks import fsdp, on_two_ranks

LAYERS = 8


class Engine:
    """Keeps a copy of what it is given."""

    def __init__(self, identity, route, failures=()):
        self.info = EngineInfo(identity, 9, "", route == "adapter", FRESH_LABEL, False, False, False)
        self.takes_tensors, self.failures = route != "files", list(failures)
        self.held, self.tensors = FRESH_LABEL, {}

    def hf_config(self):
        return tiny_model(num_hidden_layers=LAYERS).config.to_dict() | {"architectures": ["LlamaForCausalLM"]}

    async def load_tensors(self, stream):
        for name, tensor in stream:
            self.tensors[name] = tensor.clone()
            if self.failures:
                raise self.failures.pop()

    async def load_folder(self, folder):
        for file in folder.glob("*.safetensors"):
            self.tensors |= {name: tensor.clone() for name, tensor in load_file(file).items()}

    async def label(self):
        return self.held

    async def resume(self, label):
        self.held = label

    async def pause(self, *_):
        pass

    load_adapter, interrupt, assist = load_folder, pause, pause


def adapted(model, **options):
    options = {"target_modules": ["q_proj", "down_proj"]} | options
    return peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False, **options))


def model_for(route):
    model = tiny_model(num_hidden_layers=LAYERS)
    return adapted(model) if route in ("adapter", "merged") else model


def sharded(model):
    return fsdp(model, *model.get_decoder().layers)


def send(rank, route):
    """What arrives, and the most bytes of gathered tensors that were alive at once."""
    model, alive, peak, whole = sharded(model_for(route)), {}, [0], weight_stream.whole

    def watched(tensor, device):
        gathered = whole(tensor, device)
        alive[key := object()] = gathered.nbytes
        weakref.finalize(gathered.untyped_storage(), alive.pop, key)
        peak[0] = max(peak[0], sum(alive.values()))
        return gathered

    with mock.patch.multiple(weight_stream, whole=watched, BUCKET_BYTES=1):
        if route != "ray":
            engine = Engine(str(rank), route)
            asyncio.run(Updater(engine, Retry(None, 0), None).update(model, 1))
            return engine.tensors, peak[0]
        with mock.patch.object(broadcast, "require", lambda *_: SimpleNamespace(put=pickle.dumps)):
            sent = broadcast.publish(Outgoing.of(model, "state dict"), 1, 1)
    with broadcast.unpacked(sent, list(map(pickle.loads, sent.parts))) as tensors:
        return {name: tensor.clone() for name, tensor in tensors.items()}, peak[0]


@pytest.mark.parametrize("route", ["tensors", "files", "ray", "merged", "adapter"])
def test_no_rank_holds_more_than_two_layers(route):
    model = model_for(route)
    layer = sum(p.nbytes for p in model.get_decoder().layers[0].parameters())
    if route == "adapter":
        expected = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    else:
        expected = (model.merge_and_unload() if route == "merged" else model).state_dict()
    for tensors, peak in on_two_ranks(send, route):
        torch.testing.assert_close(tensors, dict(expected))
        assert 0 < peak <= 2 * layer


def fail_midway(rank, failure):
    model, engine = sharded(model_for("tensors")), Engine(str(rank), "tensors", [failure] * rank)
    updater = Updater(engine, Retry(None, 1), None)
    with mock.patch.object(weight_stream, "BUCKET_BYTES", 1):
        with pytest.raises(RuntimeError, match=r"refused|lost in the middle"):
            asyncio.run(updater.update(model, 1))
        assert updater.latest.version == 0
        asyncio.run(updater.update(model, 1))
    return engine.tensors


@pytest.mark.parametrize("failure", [RuntimeError("refused"), ConnectionError("gone")])
def test_an_engine_that_fails_midway_fails_both_ranks_and_the_next_update_works(failure):
    for tensors in on_two_ranks(fail_midway, failure):
        torch.testing.assert_close(tensors, dict(model_for("tensors").state_dict()))


def test_an_engine_that_fills_the_gpu_takes_weights_only_from_the_host():
    engine = Engine("", "tensors")
    engine.info = engine.info._replace(fills_our_gpu=True)
    updater = Updater(engine, Retry(None, 0), None)
    with pytest.raises(ValueError, match="gpu_memory_utilization"):
        asyncio.run(updater.update(model_for("tensors").to("meta"), 1))
    assert not engine.tensors
    asyncio.run(updater.update(model_for("tensors"), 1))
    assert engine.tensors


def share_an_engine(rank, route):
    engine = Engine("the same", route)
    updater = Updater(engine, Retry(None, 0), None)
    asyncio.run(updater.update(sharded(model_for(route)), 1))
    return updater.latest.label, engine.held, len(engine.tensors)


@pytest.mark.parametrize("route", ["tensors", "files", "adapter"])
def test_of_ranks_that_share_an_engine_one_loads_and_both_know_the_label(route):
    (label, held, loaded), other = on_two_ranks(share_an_engine, route)
    assert label == held and loaded > 0
    assert other == (label, FRESH_LABEL, 0)


@pytest.mark.parametrize(
    "options",
    [{"use_dora": True}, {"modules_to_save": ["lm_head", "norm"]}, {"target_modules": ["embed_tokens"]}],
)
def test_a_merge_is_pefts_own_and_leaves_the_model_as_it_was(options):
    model = adapted(tiny_model(), **options)
    with torch.no_grad():
        for parameter in filter(lambda p: p.requires_grad, model.parameters()):
            parameter.add_(0.1)
    before, stream = copy.deepcopy(model), merged_stream(model)
    tensors = dict(stream)
    assert list(stream.outline()) == list(tensors)
    torch.testing.assert_close(tensors, dict(copy.deepcopy(model).merge_and_unload().state_dict()))
    ids = torch.tensor([[3, 4]])
    assert torch.equal(model(ids).logits, before(ids).logits)
    with model.disable_adapter():
        torch.testing.assert_close(dict(merged_stream(model)), dict(tiny_model().state_dict()))


@pytest.mark.filterwarnings("ignore:.*tie")
def test_an_adapter_on_a_tied_head_is_not_merged():
    with pytest.raises(ValueError, match="one tensor in vLLM"):
        merged_stream(adapted(tiny_model(tie_word_embeddings=True), target_modules=["lm_head"]))
