import base64
import io
import struct

import numpy as np
import pytest
import torch
from PIL import Image

from llm_data import ChatTemplateError, ImageError, Transcript, tokenize_chats
from llm_data.record.images import row_images
from tests.vision import FAMILIES, camera_files, file_of, huge_png, picture, tiny_processor

A, B, C = picture(0), picture(1, (20, 50)), picture(2)
URL = "https://example.invalid/a.png"


def says(*parts, role="user"):
    def typed(part):
        return {"type": "text", "text": part} if isinstance(part, str) else {"type": "image", "image": part}

    return {"role": role, "content": [part if isinstance(part, dict) else typed(part) for part in parts]}


def own_ids(processor, messages, prompt=True):
    return processor.apply_chat_template(messages, add_generation_prompt=prompt, tokenize=True)[0]


def sampled(processor, text):
    return processor.tokenizer.encode(text + processor.tokenizer.eos_token, add_special_tokens=False)


def assert_spans_hold_every_placeholder(processor, ids, images):
    token = processor.tokenizer.convert_tokens_to_ids(
        getattr(processor.tokenizer, "image_token", processor.image_token)
    )
    assert all(ids[image.start] == ids[image.stop - 1] == token for image in images)
    assert sum(ids[image.start : image.stop].count(token) for image in images) == ids.count(token)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_prompt_is_the_processors_own(family):
    processor, messages = tiny_processor(family), [says(A, "One?", B)]
    transcript, prompts = Transcript(processor, messages), []
    text = {"idefics3": " Yes.", "qwen3_5": "Hm.\n</think>\n\nYes."}.get(family, "Yes.")
    for later in (says("And ", C, " this?"), says("Sure?"), says(A), says("End")):
        prompts.append(transcript.prompt_ids)
        assert prompts[-1] == own_ids(processor, messages)
        assert_spans_hold_every_placeholder(processor, prompts[-1], transcript.prompt_images)
        reply = transcript.add_reply(sampled(processor, text))
        messages += [says(reply["content"].strip(), role="assistant"), later]
        transcript.add_messages([later])
    batch = transcript.finish(1.0)
    assert len(batch) == (4 if family == "qwen3_5" else 1)  # it drops earlier reasoning
    assert batch.images[-1] == [A, B, C, A] and len(batch.columns()["files.digest"]) == 3
    assert batch[-1].tokens.ids.tolist() == prompts[-1] + sampled(processor, text)
    for row, images in zip(batch, row_images(batch.columns()), strict=True):
        assert_spans_hold_every_placeholder(processor, row.tokens.ids.tolist(), images)
    assert transcript.branch(1).finish().images == [[A, B]]
    assert Transcript(processor, transcript.messages[:1]).prompt_ids == prompts[0]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_finished_chat_is_the_processors_own(family):
    processor = tiny_processor(family)
    chat = [says(A, "One?"), says("Yes.", role="assistant"), says("Two?", B), says("No.", role="assistant")]
    batch = tokenize_chats([chat, [says("Text"), chat[1]]], processor)
    batch.validate()
    ids = batch[-2].tokens.ids.tolist()
    own = own_ids(processor, chat, prompt=False)
    # Qwen3.5's reply starts between two newlines, which no token may span.
    assert processor.decode(ids) == processor.decode(own) if family == "qwen3_5" else ids == own
    assert batch.images == [[A]] * (len(batch) - 2) + [[A, B], []]
    assert_spans_hold_every_placeholder(processor, ids, row_images(batch.columns())[-2])
    assert "One" not in processor.decode(batch.tokens.ids[batch.tokens.mask])


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("append_only", [False, True])
def test_a_typed_or_sampled_placeholder_is_no_image(family, append_only):
    processor = tiny_processor(family)
    typed = processor.image_token + getattr(processor.tokenizer, "image_token", "")
    transcript = Transcript(processor, [says(typed, A, typed)], append_only=append_only)
    assert_spans_hold_every_placeholder(processor, transcript.prompt_ids, transcript.prompt_images)
    assert processor.decode(transcript.prompt_ids[: transcript.prompt_images[0].start]).count(typed) >= 1
    reply = sampled(processor, f" {typed}{typed}")
    for ids in (reply, reply[:-1]):
        assert typed * 2 in transcript.add_reply(ids)["content"]
        transcript.add_messages([says(B)])
    transcript.add_reply(reply)
    batch = transcript.finish()
    assert batch.tokens.ids[batch.tokens.mask].tolist() == reply + reply[:-1] + reply
    assert batch.images[-1] == [A, B, B]
    first, second, third = row_images(batch.columns())[-1]
    assert second.stop - second.start == third.stop - third.start
    assert not any(batch[-1].tokens.mask[image.start : image.stop].any() for image in (first, second, third))


def test_every_spelling_keeps_the_original_file(tmp_path):
    processor, data, path = tiny_processor("gemma3"), file_of(A, "JPEG"), tmp_path / "a b.jpg"
    path.write_bytes(data)
    text = base64.b64encode(data).decode()
    url, loaded = f"data:image/jpeg;base64,{text}", Image.open(path)
    loaded.load()
    sources = [
        data,
        path,
        str(path),
        path.as_uri(),
        url,
        Image.open(io.BytesIO(data)),
        loaded,
        {"bytes": data},
        text,
        url.rstrip("="),
    ]
    parts = [{"type": "image", "image": source} for source in sources] + [
        {"type": "image", "path": str(path)},
        {"type": "image", "url": URL},
        {"type": "image", "base64": text},
        {"type": "image_url", "image_url": {"url": url, "detail": "low"}},
        {"type": "input_image", "image_url": url},
        {"type": "image", "source": {"type": "base64", "media_type": "image/jpeg", "data": text}},
        {"type": "image", "source": {"type": "url", "url": URL}},
        {"type": "image", "data": text, "mimeType": "image/jpeg"},
        {"image": str(path)},
    ]
    images = Transcript(processor, [says(*parts)], fetch={URL: data}.get).prompt_images
    assert [image.data for image in images] == [data] * len(parts)
    loaded.putpixel((0, 0), (1, 2, 3))
    assert Transcript(processor, [says(loaded, np.asarray(B))]).finish().images[0][0].getpixel((0, 0)) == (
        1,
        2,
        3,
    )


def test_a_photo_gives_the_same_pixels_as_a_file_and_as_a_pil_image():
    processor = tiny_processor("qwen2_5_vl")
    for name, (data, _) in camera_files().items():
        loaded = Image.open(io.BytesIO(data)).copy() if "tiff" not in name else Image.open(io.BytesIO(data))
        first, second = Transcript(processor, [says(data, loaded)]).finish().images[0]
        assert first == second and first.size == (48, 32), name


@pytest.mark.parametrize("tag", [(0x11A, 2, 3, b"72"), (0x128, 7, 4, b"abcd")])
def test_odd_exif_does_not_spoil_a_photo(tag):
    tags = b"".join(struct.pack("<HHI4s", *entry) for entry in [(0x112, 3, 1, b"\6"), tag])
    exif = b"Exif\0\0II*\0\x08\0\0\0\2\0" + tags + bytes(4)
    files = file_of(A, exif=exif), file_of(A, "JPEG", dpi=(72, 72), exif=exif), file_of(A, exif=b"unreadable")
    png, jpeg, unturned = Transcript(tiny_processor("gemma3"), [says(*files)]).finish().images[0]
    assert np.array_equal(png, np.rot90(A, -1)) and jpeg.size == png.size and unturned == A


def test_base64_needs_no_padding():
    files = [file_of(A) + bytes(extra) for extra in range(3)]
    texts = [base64.b64encode(data).decode().rstrip("=") for data in files]
    images = Transcript(tiny_processor("gemma3"), [says("Hi") | {"images": texts}]).prompt_images
    assert [image.data for image in images] == files


def test_an_open_image_is_not_taken_for_a_newer_file_of_its_name(tmp_path):
    A.save(path := tmp_path / "screen.png")
    with Image.open(path) as first:
        C.save(tmp_path / "next.png")
        (tmp_path / "next.png").replace(path)
        assert Transcript(tiny_processor("gemma3"), [says(first)]).finish().images == [[A]]


def test_a_tools_image_never_becomes_text():
    processor, text = tiny_processor("qwen2_5_vl"), base64.b64encode(file_of(A)).decode()

    def shown(content):
        return Transcript(processor, [says("Look."), {"role": "tool", "content": content}])

    for part in (
        {"type": "image", "data": text, "mimeType": "image/png", "annotations": {}, "meta": None},
        {"type": "image", "base64": text, "mime_type": "image/png"},
        {"type": "image", "image": A, "max_pixels": 999},
        {"type": "input_image", "image_url": f"data:image/png;base64,{text}", "file_id": None},
    ):
        assert shown([part]).prompt_ids == shown(A).prompt_ids
    nested = shown({"ok": 1, "shots": [A, file_of(B)]})
    assert nested.prompt_ids == shown(['{"ok": 1, "shots": [', A, ", ", B, "]}"]).prompt_ids
    assert nested.finish().images == [[A, B]]
    assert not shown([{"type": kind, "url": URL, "title": "A"} for kind in ("image", "video")]).prompt_images
    with pytest.raises(TypeError, match="not of type 'audio'"):
        shown([{"type": "audio", "data": "AAAA", "mimeType": "audio/wav"}])


def test_a_tool_result_may_be_an_image():
    processor = tiny_processor("qwen3_5")
    transcript = Transcript(processor, [says("Look.")])
    transcript.add_reply(sampled(processor, "Hm.\n</think>\n\nLooking."))
    anthropic = {"type": "tool_result", "tool_use_id": "1", "content": says("Shot:", A)["content"]}
    transcript.add_messages([says(anthropic), {"role": "tool", "content": B}])
    transcript.add_reply(sampled(processor, "Done."))
    assert transcript.finish().images == [[A, B]]


@pytest.mark.parametrize(
    ("part", "problem"),
    [
        ({"type": "image", "image": "none.png"}, r"index 2, image 1 \(none.png\): the file is missing"),
        (file_of(A)[:-900], "index 2, image 1: the file is damaged"),
        (huge_png(9000), "image 1: it is too large: 9000 x 9000"),
        ({"type": "image", "url": URL}, "a.png.: a remote URL is never fetched unless you pass fetch="),
        ({"type": "image", "url": "data:image/png;base64,abcde"}, "base64 is damaged"),
        ({"type": "image", "url": "data:video/mp4;base64,abcd"}, "audio or video"),
        (picture(size=(900, 2)), "image 1: the processor refuses it"),
        ({"type": "image"}, "needs an 'image'"),
        ({"type": "image", "image": 3}, "a PIL image, bytes, a path or a URL, not 3"),
        ({"type": "video", "video": "a.mp4"}, "not of type 'video'"),
        ({"type": "input_audio", "input_audio": {}}, "not of type 'input_audio'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_is_named_and_changes_nothing(part, problem):
    processor = tiny_processor("qwen2_5_vl")
    transcript = Transcript(processor, [says("Hi")])
    transcript.add_reply(sampled(processor, "Hi"))
    with pytest.raises((ImageError, TypeError), match=problem):
        transcript.add_messages([says(A, part)])
    transcript.add_messages([says(B)])
    assert len(transcript) == 3 and [image.data[:4] for image in transcript.prompt_images] == [b"\x89PNG"]


def test_what_cannot_show_an_image_is_refused(tokenizer):
    with pytest.raises(ChatTemplateError, match=r"reads only text, but the message at index 0 has an image"):
        Transcript(tokenizer, [says(A)])
    blind = "{% for m in messages %}{{ m.content }}{% endfor %}"
    with pytest.raises(ChatTemplateError, match="writes 0 of the conversation's 1 images"):
        Transcript(tiny_processor("gemma3"), [says(A)], template_options={"chat_template": blind})
    with pytest.raises(TypeError, match="a model writes no images"):
        tokenize_chats([[says("Draw"), says(A, role="assistant")]], tiny_processor("gemma3"))


def test_the_processors_bos_and_crops_are_kept():
    from tokenizers.processors import TemplateProcessing

    processor = tiny_processor("idefics3")
    tokenizer, messages = processor.tokenizer, [says(A, "Hi")]
    bos = [("<bos>", tokenizer.bos_token_id)]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<bos> $A", special_tokens=bos)
    ids = Transcript(processor, messages).prompt_ids
    assert ids == own_ids(processor, messages) and ids[0] == tokenizer.bos_token_id
    processor = tiny_processor("gemma3")
    if not hasattr(processor, "images_kwargs"):
        pytest.skip("this transformers turns crops on only for one call")
    processor.images_kwargs = processor.images_kwargs | {
        "do_pan_and_scan": True,
        "pan_and_scan_min_crop_size": 8,
    }
    transcript = Transcript(processor, messages)
    assert transcript.prompt_ids == own_ids(processor, messages)
    assert torch.tensor(transcript.prompt_ids).eq(processor.tokenizer.image_token_id).sum() == 27
