"""A trainer under FSDP2 samples through a collector, on two ranks that have unlike work."""

import asyncio
import gc
import time

import peft
import pytest
import torch
from tokenizers import Tokenizer, decoders
from tokenizers.models import BPE
from tokenizers.pre_tokenizers import ByteLevel
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from transformers import PreTrainedTokenizerFast

from llm_data import Trajectories, backward, group_advantages, policy_loss, score
from llm_envs import ChatEnv, Collector, Request, Sampling, TransformersPolicy, evaluate, latest_checkpoint
from tests.docs.pages import ROOT, run_page
from tests.llm_envs.policies.tiny import assert_exact, tiny_model
from tests.ranks import fsdp, on_two_ranks

WORDS, STEPS = 301, 3  # An odd vocabulary is sharded unevenly.


@pytest.fixture(scope="module")
def tokenizer():
    """One token a byte, so that the head is small."""
    backend = Tokenizer(BPE({char: n for n, char in enumerate(sorted(ByteLevel.alphabet()))}, []))
    backend.pre_tokenizer, backend.decoder = ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>"])
    backend.add_tokens([f"<{n}>" for n in range(258, WORDS)])
    turns = "{% for m in messages %}<s>{{ m.role[0] }}{{ m.content }}</s>{% endfor %}"
    template = turns + "{% if add_generation_prompt %}<s>a{% endif %}"
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", chat_template=template)


def plain(lora=False, tied=False, seed=0):
    model = tiny_model(vocab_size=WORDS, tie_word_embeddings=tied, hidden_size=16, seed=seed)
    config = peft.LoraConfig(r=3, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, config) if lora else model


def layers_of(model):
    return model.get_decoder().layers


def by_layer(model, **options):
    return fsdp(model, *layers_of(model), **options)


def checkpointed(model):
    model.train().gradient_checkpointing_enable({"use_reentrant": False})
    return by_layer(model, reshard_after_forward=True)


def wrapped_and_grouped(model):
    layers = layers_of(model)
    layers[0] = checkpoint_wrapper(layers[0])
    return fsdp(model, *layers, [model.model.norm, model.lm_head])


# How the model is made, and how it is sharded.
SETUPS = {
    "tied, checkpointed": ({"tied": True}, checkpointed),
    "lora, not resharded": ({"lora": True}, lambda model: by_layer(model, reshard_after_forward=False)),
    "wrapped and grouped": ({}, wrapped_and_grouped),
}


def digit_sum(messages, info):
    return float(sum(map(ord, messages[-1]["content"])) % 7)


def collector_of(rank, policy, reward=digit_sum, **options):
    """Rank 0 has three batches of one short turn. Rank 1 has two, of three slow turns."""

    def answer(messages, info):
        time.sleep(0.02)
        return "Go on." if len(messages) < 6 else None

    prompts = [f"Rank {rank} asks {'why ' * n}?" for n in range(4 if rank else 6)]
    env = ChatEnv(prompts, reward=reward, **({"user": answer} if rank else {}))
    sampling = Sampling(max_new_tokens=5 if rank else 3, temperature=0.8)
    options = {"epochs": 1} | options
    return Collector(env, policy, sampling=sampling, group_size=3, groups_per_batch=2, seed=rank, **options)


@torch.no_grad()
def gap(model, batch):
    return torch.cat([score(model, batch).log_probs - batch.tokens.log_probs, torch.zeros(1)]).abs().max()


def step(model, batch):
    batch.rows.advantage = group_advantages(batch)
    backward(model, batch, policy_loss, max_tokens=128)
    torch.optim.SGD(model.parameters(), lr=0.3).step()
    model.zero_grad()


def content(batch):
    return batch.to_lists()["ids"], batch.tokens.version.tolist()


def train_sharded(rank, tokenizer, setup):
    made, shard = SETUPS[setup]
    model, seen = shard(plain(**made)), []
    with collector_of(rank, TransformersPolicy(model, tokenizer)) as collector:
        for number, batch in enumerate(collector):
            seen.append((content(batch), gap(model, batch)))
            if rank == 0:
                assert collector.state_dict()["version"] == number  # while the root is not resharded
            step(model, batch)
            if number:  # The first change is left for the collector to notice.
                collector.update_weights(model)
            elif rank == 0:
                assert collector.state_dict()["version"] == 1
    return seen, [tensor.full_tensor() for tensor in model.state_dict().values()]


@pytest.mark.parametrize("setup", SETUPS)
def test_training_matches_one_process_on_a_whole_model(tokenizer, setup):
    results = on_two_ranks(train_sharded, tokenizer, setup)
    model = plain(**SETUPS[setup][0])
    collectors = [collector_of(rank, TransformersPolicy(model, tokenizer)) for rank in range(2)]
    for number in range(STEPS):
        batches = [next(collector, Trajectories.from_lists([], [])) for collector in collectors]
        for batch, (seen, _) in zip(batches, results, strict=True):
            assert len(seen) == STEPS
            assert seen[number][0] == content(batch)
            assert seen[number][1] < 1e-4
        step(model, Trajectories.cat(batches))
    assert [len(batch) for batch in batches] == [6, 0]
    for _, weights in results:
        torch.testing.assert_close(weights, list(model.state_dict().values()), atol=1e-4, rtol=0)
    assert gap(model, batches[0]) > 1e-2  # A step moves the model by far more than the tolerances.


def whole_heads():
    """The dtypes of the live tensors that have the size of a whole embedding or head."""
    gc.collect()
    tensors = (x for x in gc.get_objects() if type(x) in (torch.Tensor, torch.nn.Parameter) and not x.is_meta)
    heads = (x.untyped_storage() for x in tensors if x.numel() == WORDS * 16)
    return list({held.data_ptr(): held.nbytes() // (WORDS * 16) for held in heads if held.nbytes()}.values())


def rounded(model):
    """As FSDP2 computes: the parameters are cast, and the buffers are not."""
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    return model


def reply_of(policy):
    return asyncio.run(policy.generate(Request([5, 6, 7], 0, max_new_tokens=8)))


def in_mixed_precision(rank, tokenizer, where):
    model, held = plain(tied=True, lora=where == "everywhere"), []
    if where == "everywhere":
        by_layer(model, param_dtype=torch.bfloat16, reduce_dtype=torch.float32, reshard_after_forward=True)
    else:
        for layer in layers_of(model):
            fsdp(layer, param_dtype=torch.bfloat16, output_dtype=torch.float32)
        fsdp(model, reshard_after_forward=True)
    before, policy = whole_heads(), TransformersPolicy(model, tokenizer)
    if where == "everywhere":
        assert reply_of(policy) == reply_of(TransformersPolicy(rounded(plain(True, True)), tokenizer))
    with collector_of(rank, policy) as collector:
        for _ in range(2):
            batch = next(collector)
            held.append(whole_heads())
            assert gap(model, batch) < 0.2  # Sampling and scoring round differently in bfloat16.
            step(model, batch)
            collector.update_weights(model)
    with policy.gathered():
        return before, held, whole_heads()


@pytest.mark.parametrize(("where", "bytes_a_weight"), [("everywhere", 2), ("in the layers", 4)])
def test_whole_weights_are_in_the_compute_dtype_and_last_one_batch(tokenizer, where, bytes_a_weight):
    for before, between_batches, while_sampling in on_two_ranks(in_mixed_precision, tokenizer, where):
        assert before == [] and between_batches == [[], []]
        assert while_sampling == [bytes_a_weight]


def with_a_failure(rank, tokenizer):
    failures = [KeyError("no verdict")] * rank

    def keep(group):
        if failures:
            raise failures.pop()
        return True

    model = by_layer(plain())
    policy = TransformersPolicy(model, tokenizer)
    with collector_of(rank, policy, keep=keep) as collector:
        with pytest.raises(KeyError if rank else RuntimeError, match="no verdict"):
            next(collector)
        retried = next(collector)
        step(model, retried)
    with collector_of(rank, TransformersPolicy(plain(), tokenizer)) as collector:
        assert content(retried) == content(next(collector))


def test_an_error_on_one_rank_is_raised_on_both_and_loses_no_batch(tokenizer):
    on_two_ranks(with_a_failure, tokenizer)


def running_ahead(rank, tokenizer):
    model, states = by_layer(plain()), []
    with collector_of(rank, TransformersPolicy(model, tokenizer), max_lag=1, epochs=None) as collector:
        for _ in range(STEPS):
            states.append({name: tensor.full_tensor() for name, tensor in model.state_dict().items()})
            batch, then = next(collector), plain()
            for version, state in enumerate(states):
                then.load_state_dict(state)
                own = batch.tokens.mask & (batch.tokens.version == version)
                scores = score(then, batch).log_probs
                torch.testing.assert_close(scores[own], batch.tokens.log_probs[own], atol=1e-4, rtol=0)
            step(model, batch)
            collector.update_weights(model)
        assert batch.tokens.version.max() > 0


def test_with_lag_each_token_is_exact_for_its_version(tokenizer):
    on_two_ranks(running_ahead, tokenizer)


def outside_a_collector(rank, tokenizer, folder):
    model, prompt = by_layer(plain()), [5, 6, 7]
    policy = TransformersPolicy(model, tokenizer, Sampling(max_new_tokens=3))

    def check(expected):
        if rank:  # One rank samples alone.
            assert_exact(expected, prompt, asyncio.run(policy.generate(Request(prompt, 0))))

    check(plain())
    model.load_state_dict(by_layer(plain(seed=1)).state_dict())
    with pytest.raises(RuntimeError, match=r"with policy.gathered\(\)"):
        asyncio.run(policy.generate(Request(prompt, 0)))
    asyncio.run(policy.update_weights(model, 1))
    check(plain(seed=1))
    batch = evaluate(ChatEnv(["Hi."] * (1 + 2 * rank), reward=digit_sum), policy, groups_per_batch=1)
    assert len(batch) == 1 + 2 * rank and gap(plain(seed=1), batch) < 1e-4
    with pytest.raises(RuntimeError, match=r"with policy.gathered\(\)"):
        asyncio.run(policy.generate(Request(prompt, 0)))
    with pytest.raises(RuntimeError, match="must make the same calls"):
        evaluate(ChatEnv(["Hi."]), policy) if rank else next(collector_of(rank, policy))
    forms = {2: folder, 3: plain(seed=3).state_dict(), 4: by_layer(plain(seed=4)).state_dict(), 1: model}
    for seed, weights in (forms | {5: by_layer(plain(seed=5))}).items():
        asyncio.run(policy.update_weights(weights, seed))
        check(plain(seed=seed))
    assert gap(model, batch) < 1e-4


def test_evaluation_direct_calls_and_weights_from_elsewhere(tokenizer, tmp_path):
    plain(seed=2).save_pretrained(tmp_path)
    on_two_ranks(outside_a_collector, tokenizer, str(tmp_path))


def change_while_gathered(rank, tokenizer):
    model = by_layer(plain())
    policy = TransformersPolicy(model, tokenizer)
    with policy.gathered():
        reply_of(policy)
        model.load_state_dict(by_layer(plain(seed=1)).state_dict())
        with pytest.raises(RuntimeError, match="changes inside that block"):
            reply_of(policy)
        asyncio.run(policy.update_weights(model, 1))
        assert_exact(plain(seed=1), [5, 6, 7], reply_of(policy))


def test_weights_that_training_has_left_behind_are_not_sampled(tokenizer):
    on_two_ranks(change_while_gathered, tokenizer)


def with_whole_weights(rank, tokenizer):
    sizes, whole = [], plain(seed=1).state_dict()
    with collector_of(rank, TransformersPolicy(by_layer(plain()), tokenizer), weights=whole) as collector:
        for batch in collector:
            sizes.append(len(batch))
            collector.update_weights(whole)
    return sizes


def test_ranks_stay_in_step_when_the_weights_sent_are_not_sharded(tokenizer):
    assert on_two_ranks(with_whole_weights, tokenizer) == [[6, 6, 6], [6, 6, 0]]


def resume_unevenly(rank, tokenizer, path):
    model, path = by_layer(plain()), path / str(rank)
    with collector_of(rank, TransformersPolicy(model, tokenizer)) as collector:
        folders, batches = [], []
        for _ in range(2):
            batches.append(content(next(collector)))
            collector.update_weights(model)
            with collector.checkpoint(path, keep_last=2):
                pass
            folders.append(latest_checkpoint(path))
    with collector_of(rank, TransformersPolicy(model, tokenizer)) as collector:
        with pytest.raises(ValueError, match=r"different steps.*0: 1, 1: 2"):
            collector.resume(folders[rank], model)
        with pytest.raises(FileNotFoundError if rank else RuntimeError, match=r"has no collector\.json"):
            collector.resume(path if rank else folders[0], model)
        assert collector.version == 0
        collector.resume(folders[0], model)
        assert content(next(collector)) == batches[1]


def test_ranks_resume_from_one_step_or_not_at_all(tokenizer, tmp_path):
    on_two_ranks(resume_unevenly, tokenizer, tmp_path)


def in_other_ways(rank, tokenizer):
    split = plain()
    parallelize_module(layers_of(split)[0].mlp, init_device_mesh("cpu", (2,)), {"up_proj": ColwiseParallel()})
    with pytest.raises(TypeError, match="tensor or expert parallelism"):
        TransformersPolicy(split, tokenizer)
    with pytest.raises(ValueError, match="Load its weights first"):
        TransformersPolicy(by_layer(plain().to("meta")), tokenizer)
    with pytest.raises(ValueError, match="Make it from the sharded one"):
        asyncio.run(TransformersPolicy(plain(), tokenizer).update_weights(by_layer(plain()), 1))
    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("replicate", "shard"))
    policy = TransformersPolicy(fully_shard(plain(), mesh=mesh), tokenizer, Sampling(max_new_tokens=3))
    assert_exact(plain(), [5], asyncio.run(policy.generate(Request([5], 0))))


def test_hsdp_works_and_what_cannot_is_refused(tokenizer):
    on_two_ranks(in_other_ways, tokenizer)


def follow_the_manual(rank, tokenizer):
    model, prompts = plain(), [f"{n}?" for n in range(9)]  # two batches on one rank, and one on the other
    run_page(ROOT / "docs/fsdp.md")["train"](model, tokenizer, prompts, digit_sum)
    return model.lm_head.weight.full_tensor()


def test_the_manuals_recipe_trains(tokenizer):
    first, second = on_two_ranks(follow_the_manual, tokenizer)
    assert torch.equal(first, second)
    assert 0 < (first - plain().lm_head.weight).abs().max() < 1e-4
