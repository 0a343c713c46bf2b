import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers
from transformers import PreTrainedTokenizerFast

from llm_replay.viewer.text import Speller, printable


@pytest.fixture(scope="module")
def byte_fallback():
    """A tokenizer in Llama 2's style: it spells unknown characters in bytes, and drops a leading space."""
    words = ["▁", "a", "b", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer = Tokenizer(models.BPE({w: i for i, w in enumerate(words)}, [("▁", "a")], byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)


@given(text=st.text(st.sampled_from("ab 世界語😀é\n\ufffd"), max_size=20))
@example(text=" a 鬱蒼龘👩‍👩‍👧 b")
def test_pieces_are_whole_characters_and_cover_the_ids(tokenizer, byte_fallback, text):
    for kind in (tokenizer, byte_fallback):
        ids, speller = kind.encode(text, add_special_tokens=False), Speller(kind)
        pieces = [speller.pieces[number] for number in speller.spell(ids)]
        assert "".join(piece.text for piece in pieces) == text
        assert [token for piece in pieces for token in piece.ids] == ids


def test_a_character_that_was_cut_off_does_not_swallow_the_next_token(tokenizer):
    cut = tokenizer.encode("鬱")[:-1]
    assert Speller(tokenizer).text([*cut, 2, 10**9]) == "\ufffd<|im_end|><id 1000000000>"


def test_control_characters_are_spelled_out():
    assert printable("\x1b[2J\r\x9b\u202e\ud800 ok\n\t") == r"\x1b[2J\r\x9b\u202e\ud800 ok" + "\n\t"
