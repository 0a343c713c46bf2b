import asyncio

import torch
from vllm import SamplingParams

from llm_data import LLMOutput
from llm_envs import VLLMPolicy
from tests.vllm.models import log_probs


def test_from_vllm_output_holds_what_vllm_sampled(llm, model, tokenizer):
    asyncio.run(VLLMPolicy(llm, tokenizer).update_weights(model, 0))
    prompts = [[5, 6, 7], [8]]
    params = [SamplingParams(n=2, max_tokens=cap, logprobs=0, seed=0, ignore_eos=True) for cap in (2, 4)]
    results = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)
    output = LLMOutput.from_vllm_output(results)
    assert output.tokens.tolist() == [[5, 6, 7]] * 2 + [[0, 0, 8]] * 2
    assert output.response_mask.sum(1).tolist() == [2, 2, 4, 4]
    for row, reply in enumerate(reply for result in results for reply in result.outputs):
        real = output.response_mask[row]
        assert output.tokens_response[row][real].tolist() == list(reply.token_ids)
        assert output.text[row] == reply.text
        expected = log_probs(model, prompts[row // 2], reply.token_ids)
        torch.testing.assert_close(output.log_probs[row][real], expected, atol=1e-4, rtol=0)


def test_log_probs_that_were_not_asked_for_are_absent(llm):
    results = llm.generate([{"prompt_token_ids": [5]}], SamplingParams(max_tokens=2), use_tqdm=False)
    assert LLMOutput.from_vllm_output(results).log_probs.isnan().all()
