import torch

from llm_data import score


@torch.no_grad()
def largest_gap(model, batch):
    """How far the log-probs that vLLM recorded are from the trainer's."""
    return (score(model, batch).log_probs - batch.tokens.log_probs).abs().max().item()
