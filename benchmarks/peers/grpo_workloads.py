"""The workloads of ``grpo_shapes``: published configs with random weights, which need no download."""

import itertools
import string
from dataclasses import dataclass

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from benchmarks.peers.grpo_loops import SAMPLES, Workload

SMOLLM2 = {
    "model_type": "llama",
    "num_hidden_layers": 30,
    "vocab_size": 49_152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
}
QWEN3_5 = {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 24,
    "vocab_size": 248_320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
}
GRANITE = {
    "model_type": "granitemoe",
    "num_hidden_layers": 24,
    "vocab_size": 49_155,
    "hidden_size": 1024,
    "intermediate_size": 512,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_local_experts": 32,
    "num_experts_per_tok": 8,
    "router_aux_loss_coef": 0.0,
}
SMOLVLM_TOWER = {
    "num_hidden_layers": 12,
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_attention_heads": 12,
    "image_size": 512,
    "patch_size": 16,
}

SPECIAL = ["<|im_end|>", "<|im_start|>", "<pad>", "<image>"]
SPECIAL += ["<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% for tool in tools or [] if m == messages[0] %}{{ tool.function.name }}{% endfor %}"
    "{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TEMPLATE_TOKENS, IMAGE_TOKENS, RESULT_TOKENS = 8, 67, 32


@dataclass(frozen=True)
class Shape:
    case: str
    config: dict
    cut: int = 6
    """The layers and the vocabulary are divided by this, so that the head keeps its share of the work."""
    prompt: int = 128
    longest: int = 96
    turns: int = 1
    dtype: torch.dtype = torch.float32
    lora: bool = False
    image: bool = False
    trl_rows: int = 2
    """In a micro-batch of TRL's on a CPU. Fewer rows need less padding, and more add up fewer gradients."""


SHAPES = {
    "long": Shape("long replies", SMOLLM2, prompt=64, longest=768, trl_rows=1),
    "agent": Shape("a ten-turn agent", SMOLLM2, longest=24, turns=10, trl_rows=1),
    "bfloat16": Shape("bfloat16", SMOLLM2, cut=15, dtype=torch.bfloat16, trl_rows=1),
    "lora": Shape("LoRA", SMOLLM2, lora=True),
    "hybrid": Shape("a hybrid", QWEN3_5, trl_rows=4),
    "mixture": Shape("a mixture of experts", GRANITE, cut=12, trl_rows=4),
    "images": Shape("an image", SMOLLM2, image=True),
}


def workload(shape, device="cpu", prompts=1):
    torch.manual_seed(0)
    config = cut(shape.config, shape.cut) | {"max_position_embeddings": 8192}
    config |= {"eos_token_id": 0, "bos_token_id": 1, "pad_token_id": 2}
    tokenizer, rng = word_tokenizer(config["vocab_size"]), np.random.default_rng(0)

    def text(tokens):
        return tokenizer.decode(rng.integers(300, len(tokenizer), tokens).tolist())

    def search():
        """Look something up."""
        return text(RESULT_TOKENS)

    def content():
        if not shape.image:
            return text(shape.prompt - TEMPLATE_TOKENS - (shape.turns > 1))  # less the tool's name
        from PIL import Image

        picture = Image.fromarray(rng.integers(0, 256, (512, 512, 3), np.uint8))
        question = text(shape.prompt - TEMPLATE_TOKENS - IMAGE_TOKENS)
        return [{"type": "image", "image": picture}, {"type": "text", "text": question}]

    with torch.device(device):
        model = vision_model(config, shape) if shape.image else text_model(config, shape)
    return Workload(
        model,
        image_processor(tokenizer) if shape.image else tokenizer,
        [[{"role": "user", "content": content()}] for _ in range(prompts)],
        tuple(np.linspace(shape.longest // 3, shape.longest, SAMPLES).round().astype(int).tolist()),
        shape.turns,
        search if shape.turns > 1 else None,
        trl_rows=shape.trl_rows if device == "cpu" else None,
    )


def cut(config, by):
    return config | {key: config[key] // by for key in config.keys() & {"num_hidden_layers", "vocab_size"}}


def text_model(config, shape):
    config = transformers.AutoConfig.for_model(**config, tie_word_embeddings=True)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=shape.dtype)
    if not shape.lora:
        return model
    import peft

    return peft.get_peft_model(
        model, peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
    )


def vision_model(text_config, shape):
    config = transformers.Idefics3Config(
        text_config=text_config,
        vision_config=cut(SMOLVLM_TOWER, shape.cut),
        image_token_id=SPECIAL.index("<image>"),
        pad_token_id=SPECIAL.index("<pad>"),
        scale_factor=4,
    )
    return transformers.AutoModelForImageTextToText.from_config(config, dtype=shape.dtype)


def image_processor(tokenizer):
    size = {"longest_edge": 512}
    images = transformers.Idefics3ImageProcessorPil(size=size, max_image_size=size, do_image_splitting=False)
    return transformers.Idefics3Processor(images, tokenizer, image_seq_len=64, chat_template=TEMPLATE)


def word_tokenizer(size):
    """Special tokens, bytes, the roles, and then made-up words of one token each."""
    words = ("Ġ" + "".join(letters) for letters in itertools.product(string.ascii_lowercase, repeat=4))
    names = itertools.chain(
        SPECIAL, sorted(pre_tokenizers.ByteLevel.alphabet()), ["user", "assistant", "tool", "search"]
    )
    vocabulary = dict(zip(itertools.chain(names, words), range(size), strict=False))
    backend = Tokenizer(models.BPE(vocabulary, [], ignore_merges=True))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=SPECIAL[0], pad_token="<pad>", chat_template=TEMPLATE
    )
