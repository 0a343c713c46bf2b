import pytest
import torch
from transformers import AutoModelForSequenceClassification, LlamaConfig

from llm_envs import ChatEnv
from llm_envs.rewards import ExactMatch, LengthPenalty, MatchesFormat, MathAnswer, RewardModel
from tests.llm_data.chat.dialogues import make_tokenizer
from tests.llm_envs.environments.playing import play, said


@pytest.mark.parametrize(
    ("reward", "reply", "value"),
    [
        (ExactMatch(), " Paris\n", 1),
        (ExactMatch(), "paris", 0),
        (ExactMatch(ignore_case=True), "<think>Rome?</think> paris", 1),
        (ExactMatch("others"), "75", 1),
        (ExactMatch(pattern="<a>(.*?)</a>"), "<a>Rome</a> or rather <a>Paris</a>", 1),
        (ExactMatch(pattern="<a>(.*?)</a>"), "<think>It is <a>Paris</a>", 0),
        (MatchesFormat("<think>.+</think>\\s*\\d+"), "<think>a\nb</think>\n4", 1),
        (MatchesFormat("\\d+"), "4 or so", 0),
        (LengthPenalty(2, 6), "ab", 0),
        (LengthPenalty(2, 6), "abc", -0.25),
        (LengthPenalty(2, 6), "abcdefgh", -1),
    ],
)
def test_text_rewards(reward, reply, value):
    assert reward(said(reply), {"answer": "Paris", "others": ["x", 75]}) == value


@pytest.mark.parametrize("pattern", ["<think>.+</think>\\s*\\d+", "<think>\n.+\n</think>\n\n\\d+"])
def test_a_format_sees_the_reasoning_that_a_parser_took_out(pattern):
    reply = {"role": "assistant", "content": "4"}
    assert MatchesFormat(pattern)([reply | {"reasoning_content": "2 + 2"}], {}) == 1
    assert MatchesFormat(pattern)([reply], {}) == 0


def test_length_in_tokens_and_a_missing_column(tokenizer):
    assert LengthPenalty(1, 5, tokenizer=tokenizer)(said("one two three"), {}) == -0.5
    with pytest.raises(KeyError, match="no column 'answer'"):
        ExactMatch()(said("x"), {"solution": 1})


def test_maths_answers_from_a_rollouts_threads(tokenizer):
    pytest.importorskip("math_verify")
    replies = ["It is $\\boxed{0.5}$", "The answer is 1/2.", "<think>$\\boxed{0.5}$</think> 3", ""]
    env = ChatEnv([{"messages": "Half?", "answer": "\\frac{1}{2}"}], MathAnswer(timeout=60))
    assert play(env, tokenizer, replies, size=4).rows.reward.tolist() == [1, 1, 0, 0]
    assert MathAnswer(timeout=60)(said("So 1,200 eggs"), {"answer": "3 * 400\n#### 1200"}) == 1
    with pytest.raises(ValueError, match="no answer in the reference"):
        MathAnswer(timeout=60)(said("1"), {"answer": ""})


@pytest.mark.slow
def test_an_endless_maths_answer_is_wrong_and_the_next_is_checked():
    pytest.importorskip("math_verify")
    assert MathAnswer(timeout=1)(said("$\\boxed{9^{9^{9^{9}}}}$"), {"answer": 4}) == 0
    assert MathAnswer(timeout=60)(said("$\\boxed{2+2}$"), {"answer": 4}) == 1


@pytest.mark.parametrize(("pad", "max_tokens"), [("<EOS>", 8192), ("<EOS>", 100), (None, 8192)])
def test_a_reward_model_agrees_with_one_conversation_at_a_time(pad, max_tokens, device="cpu"):
    tokenizer = make_tokenizer()
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    pad_id = pad and tokenizer.convert_tokens_to_ids(pad)
    config = LlamaConfig(vocab_size=len(tokenizer), num_labels=1, pad_token_id=pad_id, **sizes)
    model = AutoModelForSequenceClassification.from_config(config).to(device).eval()
    replies = ["Yes", "No, and here is why", "Hm"]
    env = ChatEnv(["Question?"], RewardModel(model, tokenizer, weight=2, max_tokens=max_tokens))
    batch = play(env, tokenizer, replies, size=3)
    inputs = [tokenizer.apply_chat_template(said(reply), return_tensors="pt").to(device) for reply in replies]
    expected = [model(**one).logits.item() for one in inputs]
    assert [info["reward_parts"]["RewardModel"] for info in batch.info] == pytest.approx(expected, abs=1e-5)
    assert (batch.rows.reward / 2).tolist() == pytest.approx(expected, abs=1e-5)
