"""Small processors and vision models of four families, pictures, and rows judged by transformers alone.

Each tokenizer has one token a byte. Only ``smolvlm`` downloads anything.
"""

import functools
import importlib.util
import io
import struct
import zlib
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from llm_data import Trajectories
from llm_data.chat.processor import processor_for
from llm_data.record.images import PromptImage, digest_of, image_columns

FAMILIES = ("idefics3", "qwen2_5_vl", "qwen3_5", "gemma3")
"""SmolVLM-256M-Instruct is an ``idefics3``."""
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
WORDS = 320

_TEMPLATES = {
    "idefics3": "smolvlm",
    "qwen2_5_vl": "qwen2_5_vl",
    "qwen3_5": "qwen3_5_think",
    "gemma3": "gemma3",
}
_QWEN = ["<|im_end|>", "<|im_start|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
_TILES = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
_IDEFICS = ["<end_of_utterance>", "<|im_start|>", "<fake_token_around_image>", "<image>", "<global-img>"]
_GEMMA = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
_SPECIAL = {"idefics3": _IDEFICS + _TILES, "gemma3": ["<end_of_turn>", "<start_of_turn>", *_GEMMA.values()]}
_TEXT = {
    "vocab_size": WORDS,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "max_position_embeddings": 2048,
    "initializer_range": 0.2,  # at the usual 0.02 attention is near uniform, and wrong positions hardly show
}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 4, "initializer_range": 0.2}


class _NoVideo:
    """Qwen's video processors need torchvision, and no test reads a video."""

    @classmethod
    def get_attributes(cls):
        return ["image_processor", "tokenizer"]


class Qwen2_5_VLProcessor(_NoVideo, transformers.Qwen2_5_VLProcessor):
    pass


class Qwen3VLProcessor(_NoVideo, transformers.Qwen3VLProcessor):
    pass


def tiny_processor(family, **image_options):
    """A new processor with the family's real template, under which a picture takes 4 to 30 tokens."""
    templates = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
    template = (templates / f"{_TEMPLATES[family]}.jinja").read_text()
    tokenizer = _tokenizer(family)
    if family == "idefics3":
        sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
        images = transformers.Idefics3ImageProcessorPil(**sizes | image_options)
        return transformers.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=template)
    if family == "gemma3":
        images = transformers.Gemma3ImageProcessorPil(**{"size": {"height": 24, "width": 24}} | image_options)
        return transformers.Gemma3Processor(images, tokenizer, chat_template=template, image_seq_length=9)
    sizes = {"patch_size": 4, "size": {"shortest_edge": 16 * 16, "longest_edge": 32 * 32}}
    kind = Qwen2_5_VLProcessor if family == "qwen2_5_vl" else Qwen3VLProcessor
    return kind(
        transformers.Qwen2VLImageProcessorPil(**sizes | image_options), tokenizer, chat_template=template
    )


def _tokenizer(family):
    vocabulary = {char: index for index, char in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    # Runs of newlines merge, as they do in Gemma's vocabulary around an image.
    backend = Tokenizer(models.BPE(vocabulary | {"ĊĊ": 256, "ĊĊĊ": 257}, [("Ċ", "Ċ"), ("ĊĊ", "Ċ")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    special = _SPECIAL.get(family, _QWEN)
    backend.add_special_tokens(["<pad>", "<bos>", *special])
    named = {"extra_special_tokens": _GEMMA} if family == "gemma3" else {}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", bos_token="<bos>", eos_token=special[0], **named
    )


def tiny_vision_model(family, seed=0, **text_options):
    """A random float32 model that goes with ``tiny_processor(family)``."""
    tokenizer = _tokenizer(family)
    id_of = tokenizer.convert_tokens_to_ids
    text = _TEXT | {
        f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("pad", "bos", "eos")
    }
    siglip = _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2}
    if family == "idefics3":
        text["model_type"] = "llama"
        config = {"vision_config": siglip | {"image_size": 16}, "image_token_id": id_of("<image>")}
        config["pad_token_id"] = tokenizer.pad_token_id
    elif family == "gemma3":
        text |= {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}
        config = {f"{name}_index": id_of(token) for name, token in _GEMMA.items()}
        config |= {"vision_config": siglip | {"image_size": 24}, "mm_tokens_per_image": 9}
    else:
        names = ("vision_start", "vision_end", "image", "video")
        config = {f"{name}_token_id": id_of(token) for name, token in zip(names, _QWEN[2:], strict=True)}
        config["vision_config"] = tower = _TOWER | {"depth": 2, "num_heads": 2, "out_hidden_size": 32}
        text["rope_parameters"] = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
        if family == "qwen2_5_vl":
            tower |= {"window_size": 16, "fullatt_block_indexes": [1]}
        else:
            tower["num_position_embeddings"] = 16
            text["rope_parameters"] |= {"partial_rotary_factor": 1.0, "mrope_section": [3, 3, 2]}
            text |= {"layer_types": ["linear_attention", "full_attention"]}
            text |= {f"linear_{name}_head_dim": 8 for name in ("key", "value")}
            text |= {f"linear_num_{name}_heads": 2 for name in ("key", "value")}
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, text_config=text | text_options, **config)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("mm_input_projection_weight"):  # it starts at 0, which hides the image
            parameter.data.normal_(0, 0.2)
        elif name.endswith("A_log"):  # a state that is soon forgotten would hide a wrong one
            parameter.data.uniform_(-4, -2)
    return model


@functools.cache
def smolvlm():
    """The real model in float32, and its processor with tiling off. Both are shared: do not change them."""
    model = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32).eval()
    return model, transformers.AutoProcessor.from_pretrained(SMOLVLM, do_image_splitting=False)


def picture(seed=0, size=(40, 24)):
    """Noise, as a PIL image."""
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8))


def file_of(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def image_row(processor, parts):
    """``(ids, mask, images)`` of a row. A part is a PIL image, a text, or a list of ids that are trained."""
    ours, ids, mask, images = processor_for(processor), [], [], []
    for part in parts:
        added = part
        if isinstance(part, str):
            added = ours.tokenizer.encode(part, add_special_tokens=False)
        elif isinstance(part, Image.Image):
            made, data = ours.placeholders(part.size), file_of(part)
            text = (
                f"<|vision_start|>{made.text}<|vision_end|>" if ours.marker == "<|image_pad|>" else made.text
            )
            added = ours.tokenizer.encode(text, add_special_tokens=False)
            start = len(ids) + added.index(ours.placeholder_id)
            images.append(
                PromptImage(start, start + len(made.ids), digest_of(data), made.grid, data, ours.settings)
            )
        ids, mask = ids + added, mask + [isinstance(part, list)] * len(added)
    return ids, mask, images


def image_batch(processor, rows, **fields):
    """A batch of rows given as the parts of ``image_row``. ``fields`` go to ``from_lists``."""
    ids, mask, images = zip(*(image_row(processor, parts) for parts in rows), strict=True)
    return Trajectories.from_lists(ids, mask, **fields).with_columns(image_columns(images))


def plain_log_probs(model, processor, batch):
    """[T], from the model's own forward on each row alone. No row may hold a sampled placeholder."""
    parts = []
    for row in batch:
        ids, images, inputs = row.tokens.ids[None], row.images[0], {}
        if images:
            inputs = dict(
                processor(text=[processor.image_token * len(images)], images=[images], return_tensors="pt")
            )
            del inputs["input_ids"], inputs["attention_mask"]
            for key in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
                inputs[key] = (ids == model.config.image_token_id).long()
        if hasattr(model.model, "rope_deltas"):  # Qwen keeps those of its last call
            model.model.rope_deltas = None
        logits = model(input_ids=ids, use_cache=False, **inputs).logits[0, :-1].float()
        log_probs = (logits / row.rows.log_prob_temperature).log_softmax(-1).gather(1, ids[0, 1:, None])
        parts += [logits.new_zeros(1), log_probs[:, 0]]
    return torch.where(batch.tokens.mask, torch.cat(parts), 0)


@functools.cache
def camera_files():
    """By name, a file as cameras and editors save them, and the pixels that a viewer shows."""
    shown = np.zeros((32, 48, 3), np.uint8)
    shown[:16, :16], shown[16:, :], shown[:16, 32:] = (200, 100, 100), (100, 100, 200), (255, 255, 255)
    image, grey = Image.fromarray(shown), shown[..., 0]
    best = {"quality": 98, "subsampling": 0}
    files = {
        "cmyk": file_of(image.convert("CMYK"), "JPEG", **best),
        "palette": file_of(image.quantize(8), "GIF"),
    }
    # What a sensor stores under each orientation, from the EXIF standard's table of first rows and columns.
    across = shown.transpose(1, 0, 2)
    stored = [
        shown[:, ::-1],
        shown[::-1, ::-1],
        shown[::-1],
        across,
        across[::-1],
        across[::-1, ::-1],
        across[:, ::-1],
    ]
    for orientation, pixels in enumerate(stored, 2):
        (exif := Image.Exif())[0x0112] = orientation
        files[f"exif {orientation}"] = file_of(Image.fromarray(pixels), "JPEG", exif=exif, **best)
    clear = np.dstack([shown, np.full_like(grey, 255)])
    clear[:16, 32:] = 0
    files["alpha"] = file_of(Image.fromarray(clear))
    files["clear palette"] = file_of(Image.fromarray(clear).quantize(8))
    deep = Image.fromarray(grey.astype(np.uint16) * 257)
    greys = {"16 bits": file_of(deep), "16-bit tiff": file_of(deep, "TIFF")}
    greys["float"] = file_of(Image.fromarray(grey / np.float32(255)), "TIFF")
    return {name: (data, shown) for name, data in files.items()} | {
        name: (data, np.dstack([grey] * 3)) for name, data in greys.items()
    }


def huge_png(side):
    """A small file whose header claims this many pixels a side."""
    data = file_of(picture())
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]
