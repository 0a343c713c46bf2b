"""Distillation

The step is that of the GRPO benchmark with SmolLM2-360M-Instruct as the teacher of 135M, in float32: sample
2 prompts x 8 replies x 32 tokens, take the reverse KL and its gradient, clip that, and step fused AdamW. TRL
is given each prompt 8 times. Each side runs alone in a new process, with one step to warm up and one timed.

The divergence is the reverse KL and its gradient for 4,096 tokens x 151,936 words at width 64. Its memory is
what it adds to the peak of a process. Full logits of that size do not fit in a small machine, so they are
measured on a quarter of the tokens, and multiplied by 4. They run four matrix products to our six, as we
compute most logits again in backward, so a wide head narrows or reverses the lead in time. The kept sets have
20 ids a token.
"""

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

from benchmarks.peers.grpo_loops import Workload, load, ours, trl
from benchmarks.peers.grpo_step import measure
from benchmarks.peers.harness import Remote, Row, race
from benchmarks.peers.scoring import HEAD_TOKENS, HEAD_WORDS, head_inputs, our_head
from llm_data.models.logits import LogitTransform
from llm_data.scoring.head import Choices, FrozenLinear, LinearKL, linear_head
from llm_data.scoring.lists import IdLists
from llm_data.scoring.support_head import support_head

TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"


def run():
    yield from divergence_rows()
    yield race(
        "the head on kept sets", kept_sets(), {"our head on the whole vocabulary": our_head()}, rounds=1
    )
    seconds, theirs = (measure(loop, 2, with_teacher).seconds for loop in (ours, trl))
    yield Row("step", "s", seconds, "TRL DistillationTrainer", theirs)


def divergence_rows():
    found = []
    for make, share in ((chunked, 1), (full_logits, 4)):
        with Remote(make, HEAD_TOKENS // share) as remote:
            before = remote.peak_bytes
            found.append((remote.time(1) * share, (remote.peak_bytes - before) * share))
    (seconds, memory), (their_seconds, their_memory) = found
    yield Row("the divergence", "s", seconds, "full logits", their_seconds)
    yield Row("the divergence's peak memory", "B", memory, "full logits", their_memory)


def both_heads(tokens):
    (hidden, weight, ids), (states, teacher, _) = head_inputs(), head_inputs()
    return hidden[:tokens], weight, ids[:tokens], states[:tokens].detach(), teacher.detach()


def chunked(tokens):
    hidden, weight, ids, states, teacher_weight = both_heads(tokens)
    kl = LinearKL(FrozenLinear(teacher_weight, None, LogitTransform()), states, reverse=True)

    def work():
        choices = Choices(ids, torch.ones(len(ids)), entropy=False)
        scores = linear_head(hidden, weight, None, choices, LogitTransform(), kl)
        torch.autograd.grad(scores[:, 2].sum(), (hidden, weight))

    return work


def full_logits(tokens):
    hidden, weight, _, states, teacher_weight = both_heads(tokens)

    def work():
        student, teacher = (
            F.linear(*x).log_softmax(-1) for x in ((hidden, weight), (states, teacher_weight))
        )
        torch.autograd.grad((student.exp() * (student - teacher)).sum(), (hidden, weight))

    return work


def kept_sets(size=20):
    hidden, weight, ids = head_inputs()
    sets = (ids[:, None] + torch.arange(size) * (HEAD_WORDS // size)) % HEAD_WORDS
    support = IdLists(torch.arange(len(ids) + 1) * size, sets.flatten())
    choices = Choices(ids, torch.ones(len(ids)), False, support)
    return lambda: torch.autograd.grad(
        support_head(hidden, weight, None, choices, LogitTransform())[:, 0].sum(), (hidden, weight)
    )


def with_teacher():
    teacher = AutoModelForCausalLM.from_pretrained(TEACHER, dtype=torch.float32)
    return Workload(*load(), teacher=teacher)
