"""Rollouts from transformers' own ``generate``, handed over as another library would: as plain lists."""

import copy
from dataclasses import dataclass

import torch

from llm_data import Trajectories

QUESTIONS = ["Tell me about rivers.", "Write a short story about a fox."]


@dataclass
class Rollouts:
    model: torch.nn.Module
    tokenizer: object
    prompts: list
    replies: list

    def logits(self, model=None):
        """For each row, the logits behind its reply, from a plain forward."""
        with torch.no_grad():
            return [
                (model or self.model)(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1].float()
                for prompt, reply in zip(self.prompts, self.replies, strict=True)
            ]

    def log_probs(self, logits, *warpers):
        for warper in warpers:
            logits = [warper(None, row) for row in logits]
        chosen = zip(logits, self.replies, strict=True)
        return [row.log_softmax(1)[range(len(reply)), reply].tolist() for row, reply in chosen]

    def batch(self, log_probs, replies=None):
        rows = list(zip(self.prompts, replies or self.replies, log_probs, strict=True))
        return Trajectories.from_lists(
            [prompt + reply for prompt, reply, _ in rows],
            [[False] * len(prompt) + [True] * len(reply) for prompt, reply, _ in rows],
            [[0.0] * len(prompt) + values for prompt, _, values in rows],
            [row % 2 for row in range(len(rows))],
            [tuple(prompt) for prompt in self.prompts],
        )


def prompt_ids(tokenizer, question):
    if not tokenizer.chat_template:
        return tokenizer.encode(question)
    messages = [{"role": "system", "content": "Answer."}, {"role": "user", "content": question}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


def sample(model, tokenizer, size=3, length=24, **sampling):
    torch.manual_seed(0)
    prompts, replies, eos = [], [], tokenizer.eos_token_id
    for question in QUESTIONS:
        prompt = prompt_ids(tokenizer, question)
        ids = torch.tensor([prompt] * size)
        options = {"do_sample": True, "top_k": 0, "eos_token_id": eos, "pad_token_id": eos} | sampling
        rows = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=length, **options)
        for reply in rows[:, len(prompt) :].tolist():
            prompts.append(prompt)
            replies.append(reply[: reply.index(eos) + 1] if eos in reply else reply)
    return Rollouts(model, tokenizer, prompts, replies)


def tiny_model(tokenizer):
    """Random weights, with a head scaled to be about as sure of itself as a trained one."""
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), attention_dropout=0.5, **sizes)).eval()
    model.lm_head.weight.data *= 45
    return model


def in_bfloat16(model):
    return copy.deepcopy(model).bfloat16()


def perturbed(model, amount):
    other = copy.deepcopy(model)
    torch.manual_seed(1)
    for weight in other.parameters():
        if weight.ndim == 2:
            weight.data += amount * weight.data.std() * torch.randn_like(weight)
    return other
