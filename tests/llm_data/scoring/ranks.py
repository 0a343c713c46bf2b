"""Cases for two ranks, each with the gradient that it gives."""

import peft
import torch
from torch.nn.parallel import DistributedDataParallel

from llm_data import score
from llm_data.objectives.policy import policy_loss
from tests.llm_data.scoring.models import flat_gradient, forest, gradient, tiny_model, weighted
from tests.llm_data.scoring.test_hybrids import hybrid
from tests.ranks import fsdp


def rollouts():
    batch = forest()
    batch.tokens.log_probs = score(tiny_model(seed=1), batch).log_probs.detach()
    batch.rows.advantage = torch.linspace(-1, 1, len(batch))
    return batch


def train(model, pieces, reduction):
    for micro in pieces:
        policy_loss(score(model, micro), micro, reduction=reduction).loss.backward()
    return flat_gradient(model)


def fsdp_layers(model):
    return fsdp(model, *model.model.layers)


def fsdp_with_checkpointing_and_a_sharded_head(model):
    model.train().gradient_checkpointing_enable({"use_reentrant": False})
    return fsdp(model, *model.model.layers, model.lm_head)


def own_rows(batch, rank):
    """Rank 1 has one row, so it needs empty pieces to keep up."""
    return (batch[1:], batch[:1])[rank].micro_batches(48)


def a_share(batch, rank):
    return batch.micro_batches(48, shard=(rank, 2))


CASES = {
    "ddp": ("llama", DistributedDataParallel, own_rows, "token_mean"),
    "ddp by episode": ("llama", DistributedDataParallel, own_rows, "episode_mean"),
    "ddp on one batch": ("llama", DistributedDataParallel, a_share, "token_mean"),
    "ddp finding unused": (
        "granite",
        lambda model: DistributedDataParallel(model, find_unused_parameters=True),
        own_rows,
        "token_mean",
    ),
    "ddp recurrent": ("mamba", DistributedDataParallel, own_rows, "token_mean"),
    "fsdp": ("llama", fsdp_layers, own_rows, "token_mean"),
    "fsdp head": ("llama", fsdp_with_checkpointing_and_a_sharded_head, a_share, "episode_mean"),
    "fsdp own attention": ("bloom", lambda model: fsdp(model, *model.transformer.h), own_rows, "token_mean"),
}


def with_lora():
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return peft.get_peft_model(tiny_model(), config)


def against_the_base_model(model):
    for _ in range(2):
        model.zero_grad()
        scores = score(model, forest(), reference=model.disable_adapter)
        weighted(scores.log_probs - scores.ref_log_probs).backward()
    return scores.ref_log_probs, flat_gradient(model)


def scores_and_gradient(model):
    log_probs = score(model, forest()).log_probs
    return log_probs.detach(), gradient(model, weighted(log_probs))


def mixture():
    return hybrid("qwen3_next")


def balanced(model):
    model.train().gradient_checkpointing_enable({"use_reentrant": False})
    return gradient(model, score(model, forest(), router_loss=True).router_loss)


def on_one_batch():
    """Cases in which both ranks score the same rows."""
    lora, plain, sharded_mixture = with_lora(), tiny_model(), mixture()
    return {
        "lora in bfloat16": against_the_base_model(
            fsdp(lora, *lora.base_model.model.model.layers, param_dtype=torch.bfloat16)
        ),
        "output dtype": scores_and_gradient(fsdp(plain, plain.lm_head, output_dtype=torch.bfloat16)),
        "fsdp router loss": balanced(fsdp_layers(sharded_mixture)),
    }


def on_a_rank(rank):
    batch = rollouts()
    gradients = {
        name: train(wrap(tiny_model(kind)), cut(batch, rank), reduction)
        for name, (kind, wrap, cut, reduction) in CASES.items()
    }
    return gradients | on_one_batch()
