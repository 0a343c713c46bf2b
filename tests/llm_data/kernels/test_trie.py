from itertools import pairwise, takewhile

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from llm_data.kernels.trie import build_trie

ROWS = st.lists(st.lists(st.integers(0, 2), max_size=7), max_size=14)


def flatten(rows):
    return np.array([i for row in rows for i in row], np.int64), np.cumsum([0, *map(len, rows)])


def test_the_example_of_the_module():
    trie = build_trie(torch.tensor([1, 2, 3, 1, 2, 4, 5, 6]), torch.tensor([0, 3, 7, 8]))
    assert trie.bounds.tolist() == [0, 2, 3, 5, 6]
    assert trie.parent.tolist() == [-1, 0, 0, -1]
    assert trie.subtree_ends().tolist() == [5, 3, 5, 6]
    assert trie.slots().tolist() == [0, 1, 2, 0, 1, 3, 4, 5]


@settings(max_examples=200)
@given(ROWS)
def test_rows_are_sorted_stably_with_their_common_prefixes(rows):
    trie = build_trie(*flatten(rows))
    order = sorted(range(len(rows)), key=rows.__getitem__)
    neighbours = pairwise([[], *sorted(rows)])
    common = [len(list(takewhile(lambda p: p[0] == p[1], zip(a, b, strict=False)))) for a, b in neighbours]
    assert trie.order.tolist() == order
    assert trie.shared.tolist() == common


@settings(max_examples=200)
@given(ROWS)
def test_slots_are_the_distinct_prefixes_depth_first(rows):
    ids, offsets = flatten(rows)
    trie = build_trie(ids, offsets)
    of_tokens = [row[: n + 1] for row in rows for n in range(len(row))]
    prefixes = [list(p) for p in sorted(set(map(tuple, of_tokens)))]
    assert [prefixes[slot] for slot in trie.slots()] == of_tokens
    assert ids[trie.count_from(trie.source)].tolist() == [p[-1] for p in prefixes]
    assert trie.count_from(trie.depth).tolist() == [len(p) - 1 for p in prefixes]
    for start, end in zip(trie.bounds, trie.subtree_ends(), strict=False):
        stem = prefixes[start]
        assert [s for s, p in enumerate(prefixes) if p[: len(stem)] == stem] == list(range(start, end))
