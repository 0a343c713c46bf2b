"""The same step, written four ways. Each takes ``steps`` steps of a workload, and calls ``done`` after each.

``done`` is told the tokens in the step's rows, where the loop knows them. Each loop imports its own library,
so that a process's memory holds no other.
"""

import contextlib
import itertools
import json
import os
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, SAMPLES, TOKENS = 2, 8, 32
LEARNING_RATE, CLIP = 1e-6, 0.2
GSM8K = Path(os.environ.get("LLM_DATA_TEST_DATA", ""), "gsm8k/train.jsonl")
STAND_INS = [
    "A bakery made 64 rolls on Monday, and then it made a quarter as many rolls on Tuesday. "
    "How many rolls did the bakery make altogether on Monday and Tuesday?",
    "A plumber charges $36 an hour. Today, she worked for only 40 minutes. How much did she charge?",
]


@dataclass(frozen=True)
class Workload:
    """What one step samples and trains on. TorchRL and the bare loop take only the defaults."""

    model: Any
    tokenizer: Any
    """Or a processor."""
    chats: list
    lengths: tuple[int, ...] = (TOKENS,) * SAMPLES
    """The tokens in each reply to a prompt, whatever the model would prefer."""
    turns: int = 1
    """An episode's replies are all of one length. Each but the last is read as a call of ``tool``."""
    tool: Any = None
    teacher: Any = None
    """With one, the loss is the reverse KL, and there is no reward."""
    trl_rows: int | None = None
    """The rows in a micro-batch of TRL's, which pads each to its longest. By default, all."""

    @property
    def trained_tokens(self):
        return len(self.chats) * sum(self.lengths) * self.turns

    def as_call(self, text):
        call = {"type": "function", "function": {"name": self.tool.__name__, "arguments": {}}}
        return {"role": "assistant", "content": text, "tool_calls": [call]}


def load():
    """The model, its tokenizer, and the prompts as chats."""
    torch.manual_seed(0)
    questions = STAND_INS
    if GSM8K.exists():
        questions = [json.loads(line)["question"] for line in GSM8K.read_text("utf-8").splitlines()[:PROMPTS]]
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    return model, tokenizer, [[{"role": "user", "content": question}] for question in questions]


def reward(text):
    """No reply reaches an answer in so few tokens. This varies within a group, and is never its mean."""
    return len(text) ** 0.5


def updater(model):
    """What transformers' Trainer does with a gradient by default."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, weight_decay=0, fused=True)

    def update():
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        assert 0 < norm < torch.inf, "the step computed no gradient"
        optimizer.step()
        optimizer.zero_grad()

    return update


def advantages(tokenizer, replies):
    rewards = torch.tensor([reward(text) for text in tokenizer.batch_decode(replies)]).view(PROMPTS, SAMPLES)
    return ((rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)).flatten()


def padded_prompts(tokenizer, chats):
    encoded = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    return encoded["input_ids"], encoded["attention_mask"]


def ours(work, steps, done):
    from llm_data import backward, distillation_loss, group_advantages, policy_loss
    from llm_envs import ChatEnv, Collector, Limits
    from llm_replay import GroupSampler, LazyTensorStorage, ReplayBuffer

    def rewarded(messages, info):
        return reward(next(m["content"] for m in reversed(messages) if m["role"] == "assistant"))

    model, prompts, agent = work.model, len(work.chats), {}
    if work.tool:
        agent = {"tools": [work.tool], "parser": lambda text, _: work.as_call(text), "append_only": True}
    env = ChatEnv(work.chats, reward=rewarded, limits=Limits(turns=work.turns), **agent)
    processor = work.tokenizer if hasattr(work.tokenizer, "image_processor") else None
    buffer = ReplayBuffer(LazyTensorStorage(1024), GroupSampler(max_lag=1, max_uses=1))
    update, policy = updater(model), policy_with_set_lengths(work)
    with Collector(
        env, policy, group_size=SAMPLES, groups_per_batch=prompts, seed=0, epochs=steps
    ) as collector:
        for fresh in collector:
            buffer.extend(fresh)
            batch = buffer.sample(prompts)
            assert batch.tokens.mask.sum() == work.trained_tokens
            if work.teacher:
                backward(model, batch, distillation_loss, teacher=work.teacher)
            else:
                batch.rows.advantage = group_advantages(batch)
                assert batch.rows.advantage.all()  # or backward would leave the row out
                backward(model, batch, policy_loss, max_tokens=4096, processor=processor)
            update()
            collector.update_weights(model)
            done(len(batch.tokens.ids))


def policy_with_set_lengths(work):
    from llm_data import Finish
    from llm_envs import Sampling, TransformersPolicy

    unused, by_opening, starts = itertools.cycle(work.lengths), {}, set()

    class SetLengths(TransformersPolicy):
        async def generate(self, request):
            """An episode's later turns are known by the opening of its first reply."""
            openings = (tuple(request.prompt_ids[start : start + 4]) for start in starts)
            length = next(filter(None, map(by_opening.get, openings)), None)
            first, length = length is None, length or next(unused)
            reply = await super().generate(replace(request, max_new_tokens=length))
            if work.turns == 1:
                return reply
            if first:
                starts.add(len(request.prompt_ids))
                by_opening[tuple(reply.ids[:4])] = length
            return replace(reply, ids=[*reply.ids[:-1], self.tokenizer.eos_token_id], finish=Finish.STOP)

    return SetLengths(work.model, work.tokenizer, Sampling(max_new_tokens=max(work.lengths), stop_ids=()))


def trl(work, steps, done):
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import DistillationConfig, DistillationTrainer, GRPOConfig, GRPOTrainer

    class Done(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            done(seen.pop() if seen else None)

    def rewarded(completions, completion_ids, **_):
        rewards = [reward(reply[-1]["content"]) for reply in completions]
        assert torch.tensor(rewards).view(-1, SAMPLES).std(1).all()
        seen.append(sum(map(len, completion_ids)) + prompt_tokens[0])
        prompt_tokens.clear()
        return rewards

    folder, rows, seen = tempfile.TemporaryDirectory(), len(work.chats) * SAMPLES, []
    prompt_tokens = generate_set_lengths(work)
    longest = max(work.lengths) if work.turns == 1 else work.model.config.max_position_embeddings
    options = {
        "max_steps": steps,
        "per_device_train_batch_size": work.trl_rows or rows,
        "gradient_accumulation_steps": rows // (work.trl_rows or rows),
        "max_completion_length": longest,
        "generation_kwargs": dict.fromkeys(("min_new_tokens", "max_new_tokens"), max(work.lengths)),
        "learning_rate": LEARNING_RATE,
        "lr_scheduler_type": "constant",
        "gradient_checkpointing": False,
        "bf16": False,  # the model's own dtype, with no autocast
        "use_cpu": work.model.device.type == "cpu",
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    shared = {"processing_class": work.tokenizer, "callbacks": [Done()]}
    if work.teacher:
        config = DistillationConfig(folder.name, beta=1.0, **options)  # the reverse KL
        prompts = Dataset.from_dict({"prompt": work.chats * SAMPLES})
        trainer = DistillationTrainer(work.model, work.teacher, args=config, train_dataset=prompts, **shared)
    else:
        if work.tool:
            shared["tools"], options["max_tool_calling_iterations"] = [work.tool], work.turns - 1
            tokenizer = work.tokenizer
            tokenizer.response_template = "any reply is a call"
            tokenizer.parse_response = lambda ids, **_: work.as_call(tokenizer.decode(ids))
        config = GRPOConfig(folder.name, num_generations=SAMPLES, **options)
        # The chats are looked up, since Arrow cannot hold a message with a picture.
        prompts = Dataset.from_dict({"n": range(len(work.chats))})
        prompts.set_transform(lambda numbers: {"prompt": [work.chats[n] for n in numbers["n"]]})
        trainer = GRPOTrainer(work.model, rewarded, args=config, train_dataset=prompts, **shared)
    with folder, contextlib.redirect_stdout(sys.stderr):
        trainer.train()


def generate_set_lengths(work):
    """Make the model's ``generate`` end each reply at its length. Gives each call's prompt tokens."""
    generate, prompt_tokens = work.model.generate, []
    stop = getattr(work.tokenizer, "tokenizer", work.tokenizer).eos_token_id
    ending = work.turns > 1 or len(set(work.lengths)) > 1

    def ended(**inputs):
        start = inputs["input_ids"].shape[1]
        prompt_tokens.append(int(inputs["attention_mask"].sum()))

        def end(ids, scores):
            for sample, length in enumerate(work.lengths):
                if ids.shape[1] - start == length - 1:
                    scores[sample::SAMPLES] = -torch.inf
                    scores[sample::SAMPLES, stop] = 0
            return scores

        return generate(**inputs, logits_processor=[end] if ending else None)

    work.model.generate = ended
    return prompt_tokens


def torchrl(work, steps, done):
    """Its token mode, which skips the parsing of chat histories, with no environment or buffer around it."""
    from tensordict import TensorDict, set_list_to_stack
    from torchrl.modules.llm import TransformersWrapper
    from torchrl.objectives.llm import GRPOLoss

    set_list_to_stack(True).set()
    model, tokenizer, chats = work.model, work.tokenizer, work.chats
    model.generation_config.update(do_sample=True, top_k=0)  # The wrapper refuses 0; the default is 50.
    mode = {"tokenizer": tokenizer, "input_mode": "tokens", "pad_output": True}
    sampling = {"do_sample": True, "min_new_tokens": TOKENS, "max_new_tokens": TOKENS}
    sampler = TransformersWrapper(model, generate_kwargs=sampling, return_log_probs=True, **mode)
    learner = TransformersWrapper(model, generate=False, **mode)
    loss = GRPOLoss(learner, clip_epsilon=CLIP, entropy_bonus=False, masking_strategy="rlhf")
    update, rows = updater(model), PROMPTS * SAMPLES

    def step():
        ids, mask = (part.repeat_interleave(SAMPLES, 0) for part in padded_prompts(tokenizer, chats))
        with torch.no_grad():
            sampled = sampler(TensorDict({("tokens", "prompt"): ids, "attention_mask": mask}, [rows]))
        full, replies = sampled["tokens", "full"], sampled["tokens", "response"]
        trained = (torch.arange(full.shape[1]) >= ids.shape[1]).expand_as(full)
        before_replies = (ids.shape[1], 0)
        data = {
            ("tokens", "full"): full,
            ("masks", "all_attention_mask"): torch.nn.functional.pad(mask, (0, TOKENS), value=1).bool(),
            ("masks", "all_assistant_mask"): trained,
            ("log_probs", "full"): torch.nn.functional.pad(sampled["log_probs", "response"], before_replies),
            "advantage": advantages(tokenizer, replies).view(rows, 1, 1),
        }
        loss(TensorDict(data, [rows])).loss_objective.backward()
        update()

    for _ in range(steps):
        step()
        done(None)


def bare(work, steps, done):
    model, tokenizer, chats = work.model, work.tokenizer, work.chats
    update = updater(model)

    def prefill():
        """Run each prompt once, and give its replies the cache, the mask and their first logits."""
        ids, mask = padded_prompts(tokenizer, chats)
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        out = model(ids, mask, positions, use_cache=True, logits_to_keep=1)
        out.cache.batch_repeat_interleave(SAMPLES)
        return out.cache, *(part.repeat_interleave(SAMPLES, 0) for part in (mask, out.logits))

    def extend(cache, mask, ids):
        mask = torch.cat([mask, torch.ones_like(ids)], 1)
        return mask, model(ids, mask, mask.cumsum(1)[:, -ids.shape[1] :] - 1, cache).logits

    @torch.no_grad()
    def sample():
        cache, mask, logits = prefill()
        ids = [torch.multinomial(logits[:, 0].softmax(-1), 1)]
        while len(ids) < TOKENS:
            mask, logits = extend(cache, mask, ids[-1])
            ids.append(torch.multinomial(logits[:, 0].softmax(-1), 1))
        return torch.cat(ids, 1)

    def step():
        replies = sample()
        cache, mask, first = prefill()
        logits = torch.cat([first, extend(cache, mask, replies[:, :-1])[1]], 1)
        log_probs = logits.log_softmax(-1).gather(-1, replies[..., None])[..., 0]
        ratio, advantage = (log_probs - log_probs.detach()).exp(), advantages(tokenizer, replies)[:, None]
        (-torch.min(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage).mean()).backward()
        update()

    for _ in range(steps):
        step()
        done(None)
