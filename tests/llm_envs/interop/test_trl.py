import copy

import pytest
import torch

from llm_envs import ChatEnv, Limits, Sampling, TransformersPolicy
from llm_envs.interop import TRLRollouts
from tests.llm_data.scoring.models import tiny_model
from tests.llm_envs.scripted import ScriptedPolicy

trl = pytest.importorskip("trl")

# The two prompts read the same, and differ only in a column that TRL does not hand over.
PROMPTS = [{"messages": [{"role": "user", "content": "Hi"}], "base": base} for base in (0, 100)]


def length_reward(messages, info):
    return info["base"] + len(messages[-1]["content"])


def chat_env(**options):
    options = {"reward": length_reward, "user": lambda *_: "Again.", "limits": Limits(turns=2)} | options
    return ChatEnv(PROMPTS, system="Go.", **options)


@pytest.fixture
def model(tokenizer):
    return tiny_model(vocab_size=len(tokenizer), hidden_size=16, num_hidden_layers=1)


@pytest.fixture
def make_trainer(tmp_path, model, tokenizer, monkeypatch):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")

    class Watched(trl.GRPOTrainer):
        """Keeps what each step trains on, with the log-probs that TRL itself gives those tokens."""

        def compute_loss(self, model, inputs, **options):
            ids = torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], 1)
            attention = torch.cat([inputs["prompt_mask"], inputs["completion_mask"]], 1)
            with torch.no_grad():
                width = inputs["completion_ids"].shape[1]
                scored = self._get_per_token_logps_and_entropies(model, ids, attention, width)[0]
            self.seen.append(inputs | {"scored": scored})
            return super().compute_loss(model, inputs, **options)

    def make(rollouts, **options):
        sizes = {
            "max_steps": 2,
            "per_device_train_batch_size": 6,
            "num_generations": 3,
            "learning_rate": 0.01,
        }
        config = trl.GRPOConfig(
            tmp_path, use_cpu=True, bf16=False, save_strategy="no", report_to=[], **sizes, **options
        )
        trainer = Watched(
            model,
            rollouts.reward,
            config,
            train_dataset=rollouts.dataset(),
            processing_class=copy.copy(tokenizer),
            rollout_func=rollouts,
        )
        trainer.seen = []
        return trainer

    return make


def test_grpo_trainer_steps_on_the_tokens_that_were_sampled(model, tokenizer, make_trainer):
    played, before = [], model.lm_head.weight.detach().clone()
    policy = TransformersPolicy(model, tokenizer, Sampling(max_new_tokens=3, temperature=0.7))
    trainer = make_trainer(
        TRLRollouts(chat_env(append_only=True), policy, on_batch=played.append), temperature=0.7
    )
    trainer.train()
    assert len(played) == len(trainer.seen) == 2
    for step, (batch, seen) in enumerate(zip(played, trainer.seen, strict=True)):
        trained = (seen["completion_mask"] * seen["tool_mask"]).bool()
        assert trained.sum(1).tolist() == [6] * 6 and (seen["completion_mask"].sum(1) > 6).all()
        assert sorted(seen["completion_ids"][trained].tolist()) == sorted(
            batch.tokens.ids[batch.tokens.mask].tolist()
        )
        torch.testing.assert_close(
            seen["scored"][trained], seen["sampling_per_token_logps"][trained], atol=1e-4, rtol=0
        )
        assert batch.tokens.version[batch.tokens.mask].unique().tolist() == [step]
        assert sorted(info["base"] for info in batch.info) == [0] * 3 + [100] * 3
        assert len(set(map(tuple, batch.to_lists()["ids"]))) == 6
        rewards = batch.rows.reward.view(2, 3)
        advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
        torch.testing.assert_close(seen["advantages"].sort().values, advantages.flatten().sort().values)
    assert not model.lm_head.weight.equal(before)


def test_the_policy_gets_weights_that_change_within_a_step(model, tokenizer, make_trainer):
    class Counting(ScriptedPolicy):
        async def update_weights(self, weights, version):
            received.append(weights.lm_head.weight.sum().item())

    received, rollouts = [], TRLRollouts(chat_env(append_only=True), Counting(tokenizer))
    trainer, prompts = make_trainer(rollouts), list(rollouts.dataset()["prompt"])
    for _ in range(2):
        rollouts(prompts, trainer)
    model.load_state_dict({name: torch.zeros_like(values) for name, values in model.state_dict().items()})
    rollouts(prompts, trainer)
    assert len(received) == 2 and received[0] != received[1] == 0


def test_an_episode_with_no_reply_is_unscored_and_untrained(tokenizer, make_trainer):
    trainer = make_trainer(TRLRollouts(chat_env(), ScriptedPolicy(tokenizer, context_length=4)))
    trainer.train()
    assert not any(seen["tool_mask"].any() or seen["advantages"].any() for seen in trainer.seen)


def test_what_trl_would_train_on_wrongly_is_refused(tokenizer, make_trainer):
    rollouts = TRLRollouts(chat_env(), ScriptedPolicy(tokenizer))
    trainer, prompts = make_trainer(rollouts, temperature=0.5), list(rollouts.dataset()["prompt"])
    with pytest.raises(ValueError, match=r"temperature 1, but TRL would score at 0\.5"):
        rollouts(prompts, trainer)
    with pytest.raises(ValueError, match=r"rollouts\.dataset"):
        rollouts(["Hi"], trainer)

    forgetful = tokenizer.chat_template.replace(
        "message['content']",
        "(message['content'].split('</think>')[-1] if not loop.last else message['content'])",
    )
    env = chat_env(template_options={"chat_template": forgetful})
    with pytest.raises(ValueError, match="append_only"):
        TRLRollouts(env, ScriptedPolicy(tokenizer, lambda _: "<think>hm</think>Yes"))(prompts, trainer)


def test_tools_that_trl_would_run_itself_are_refused(tokenizer, make_trainer):
    rollouts = TRLRollouts(chat_env(append_only=True), ScriptedPolicy(tokenizer))
    trainer = make_trainer(rollouts)
    trainer.tools = [len]
    with pytest.raises(ValueError, match="TRL ignores env_mask"):
        rollouts(list(rollouts.dataset()["prompt"]), trainer)


def test_a_group_is_not_split_between_processes(tokenizer, make_trainer, monkeypatch):
    rollouts = TRLRollouts(chat_env(append_only=True), ScriptedPolicy(tokenizer))
    trainer = make_trainer(rollouts)
    monkeypatch.setattr(type(trainer.accelerator), "num_processes", 2)
    with pytest.raises(ValueError, match="split a group of 3"):
        rollouts(list(rollouts.dataset()["prompt"]), trainer)


@pytest.mark.parametrize("correction", [True, False])
def test_a_sampler_that_trl_does_not_own_gets_its_importance_correction(tokenizer, make_trainer, correction):
    trainer = make_trainer(
        TRLRollouts(chat_env(append_only=True), ScriptedPolicy(tokenizer)),
        vllm_importance_sampling_correction=correction,
        vllm_importance_sampling_mode="token_truncate",
    )
    trainer.train()
    seen = trainer.seen[-1]
    loss, scored = trainer.compute_loss(trainer.model, seen), trainer.seen[-1]["scored"]
    weight = (scored - seen["sampling_per_token_logps"]).exp().clamp(max=3) if correction else 1
    trained = seen["completion_mask"] * seen["tool_mask"]
    expected = -(weight * seen["advantages"][:, None] * trained).sum() / trained.sum()
    torch.testing.assert_close(loss, expected, rtol=1e-3, atol=1e-8 if correction else 1e-6)
    assert not trainer.use_vllm


def test_raw_log_probs_are_not_given_to_the_correction(tokenizer, make_trainer):
    policy = ScriptedPolicy(tokenizer, sampling=Sampling(temperature=0.5))  # its log-probs are at 1
    with pytest.raises(ValueError, match="processed_logprobs"):
        make_trainer(TRLRollouts(chat_env(append_only=True), policy), temperature=0.5).train()
