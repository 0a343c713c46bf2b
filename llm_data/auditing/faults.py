"""Everything that an audit can name, and what usually puts it right."""

REMEDIES = {
    # From the data alone.
    "positive_log_probs": (
        "Record log_softmax of the logits: not logits, probabilities, losses or a fill value such as 1.0."
    ),
    "missing_log_probs": (
        "Ask the sampler for the log-prob of each token that it returns, and do not mask tokens that it did"
        " not write. Until then, recompute them with score."
    ),
    "impossible_log_probs": (
        "These are placeholders, as vLLM's -9999 is, or the sampler did not write these tokens. Take forced"
        " tokens out of the mask, or recompute their log-probs with score."
    ),
    "zero_filled_log_probs": (
        "Record an absent log-prob as NaN, and keep tokens that the policy did not write out of the mask."
    ),
    "first_log_prob_zero": (
        "The first reply token has a log-prob like any other. TorchRL 0.15's TransformersWrapper sets it to"
        " 0, and so does code that shifts log-probs and pads them. Recompute it with score."
    ),
    "renormalized_rows": (
        "score and policy_loss refuse these rows. Sample with record_support=True, or record log-probs of the"
        " full softmax."
    ),
    "duplicate_samples": "Give each sample of a group its own seed, and check that the temperature is not 0.",
    "no_signal_groups": (
        "These groups give no gradient. Use prompts nearer the policy's ability, larger groups or a finer"
        " reward, or leave them out and sample more."
    ),
    "unscored_episodes": "Check whether the reward function failed or timed out on these episodes.",
    "rewarded_truncation": "Raise the cap on new tokens, or score replies that were cut short as failures.",
    "stale_versions": "Update the sampler's weights more often, or sample with a max_lag.",
    "reward_follows_length": (
        "Read the longest and the shortest replies. Check that length is what you mean to pay for."
    ),
    # With a tokenizer.
    "trained_prompt": "Mask only the tokens that the policy sampled, as they are appended.",
    "trained_padding": "End each reply at its first stop token, and leave the rest out of the row.",
    "untrained_stop_token": (
        "Keep a sampled stop token in the mask, or the policy never learns to stop. A mask made from"
        " ids != pad_id loses it when the pad and stop tokens are the same."
    ),
    "doubled_bos": "The chat template writes the BOS: tokenize its text with add_special_tokens=False.",
    # On images. All but the first two need a processor.
    "damaged_image": "Make these rows again from the images' files, or leave them out.",
    "image_placeholders": (
        "Make rows with the processor that the model is run with, and never cut, resize or swap an image or"
        " its placeholders afterwards."
    ),
    "image_settings": "Sample and train with one processor, with the same size, tiling and normalisation.",
    "missing_image": "Keep each image with its row, as a Transcript does. The model sees no picture here.",
    # With a model.
    "shifted_log_probs": "Entry i must hold the log-prob of token i. Look for an extra or a lost shift.",
    "wrong_temperature": (
        "Set rows.log_prob_temperature to this temperature, so that score uses it too; in another trainer,"
        " divide the logits by it."
    ),
    "top_k_log_probs": (
        "Record log-probs before top-k, or turn it off. transformers' generate applies top_k=50 by default."
    ),
    "top_p_log_probs": "Record log-probs before top-p, or turn it off. A generation config may set it.",
    "retokenized_text": (
        "Train on the ids that were sampled, never on their decoded text tokenized again. If the weights"
        " changed in the middle of these replies, record each token's version."
    ),
    "other_weights": (
        "Check that the sampler got the weights and cleared its prefix cache, that it ran this"
        " checkpoint, and that it saw these prompt ids: the same template, no padding, tokenized once."
    ),
}

# What to change about each cause of the gap. A name with a suffix is a special case of its cause.
CHANGES = {
    "temperature": "score replays it. In another trainer, divide the logits by the temperature.",
    "temperature/fitted": REMEDIES["wrong_temperature"],
    "truncation": "score replays the kept sets. For another trainer, turn top-k and top-p off.",
    "truncation/unrecorded": "Sample with record_support=True, or turn top-k and top-p off.",
    "routes": "score replays the recorded experts. In another trainer, turn on its routing replay.",
    "stale_weights": (
        "Update the sampler's weights more often, draw with a max_lag, or let policy_loss correct for it."
    ),
    "stale_weights/all": (
        "No token is of the model's version, so this share includes precision. Pass older_models to tell them"
        " apart. Update the sampler's weights more often, or draw with a max_lag."
    ),
    "precision": (
        "Run the sampler and the trainer in one type, with a float32 head; float16 rounds less than bfloat16."
        " Or pass correction_cap to policy_loss."
    ),
    "precision/mixture": (
        "Rounding makes this mixture's routers pick other experts, and the batch does not say which. Sample"
        " with record_routes=True, and audit again."
    ),
    "other": "See the findings: these log-probs are shifted or filled in, or their ids were changed.",
}
