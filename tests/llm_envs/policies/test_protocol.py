import copy
import math

import pytest

from llm_envs import Sampling
from llm_envs.policies.sampling import stop_ids_of


@pytest.mark.parametrize(
    "setting",
    [
        {"max_new_tokens": 0},
        {"temperature": -1},
        {"temperature": math.nan},
        {"top_k": -1},
        {"top_p": 0},
        {"stop": "</answer>"},
        {"stop": [""]},
    ],
)
def test_a_bad_setting_is_named(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        Sampling(**setting)


def test_the_templates_end_of_turn_stops_a_reply_where_it_is_not_the_eos(tokenizer):
    other = copy.deepcopy(tokenizer)
    other.eos_token = "<|endoftext|>"
    assert stop_ids_of(Sampling(), other) == set(other.convert_tokens_to_ids(["<|endoftext|>", "<|im_end|>"]))
    assert stop_ids_of(Sampling(stop_ids=[7]), other) == {7}
