"""A checkpoint of format 1, which every later release must resume to the same prompts and seeds.

Never change these values or the files in version_1/. The run had taken one batch and two weight updates, and
had two more batches under way.
"""

from pathlib import Path

from llm_envs import Collector, Limits, latest_checkpoint
from tests.llm_envs.collectors.runs import numbered_env, prompts_of
from tests.llm_envs.scripted import ScriptedPolicy

RUN = {"group_size": 2, "groups_per_batch": 1, "seed": 7, "epochs": 2}
PROMPTS_LEFT = [3, 4, 0, 1, 4, 1, 3, 2, 0]
THIRD_GROUPS_SEEDS = {8990115023562422263, 7331524383789333198, 3642108533551148193, 1200747600522648187}
THIRD_GROUPS_PROMPT_ID = 2417104375221052067


def test_it_resumes_to_the_same_prompts_and_seeds(tokenizer):
    env, policy = numbered_env(5, user=lambda *_: "Go on.", limits=Limits(turns=2)), ScriptedPolicy(tokenizer)
    with Collector(env, policy, **RUN) as collector:
        collector.resume(latest_checkpoint(Path(__file__).with_name("version_1")), None)
        assert (collector.version, policy.version, collector.counts.delivered) == (2, 2, 1)
        batches = list(collector)
    assert [prompt for batch in batches for prompt in prompts_of(batch)] == PROMPTS_LEFT
    assert {request.seed for request in policy.requests[4:8]} == THIRD_GROUPS_SEEDS
    assert batches[1].rows.prompt_id.tolist() == [THIRD_GROUPS_PROMPT_ID] * 2
