import torch
from safetensors.torch import load_file

from llm_envs.policies.staging import Staging
from tests.llm_envs.policies.tiny import tiny_model


def test_tied_weights_are_written_under_both_names(tmp_path):
    staging, tensors = Staging(tmp_path), dict(tiny_model(tie_word_embeddings=True).state_dict())
    saved = load_file(staging.save([tensors]) / "model-00000.safetensors")
    torch.testing.assert_close(saved, tensors, atol=0, rtol=0)
