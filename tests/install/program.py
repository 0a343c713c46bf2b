"""What must work with no extra: the record and every storage. It leaves a store at its argument."""

import sys

from llm_data import Trajectories, audit, group_advantages
from llm_replay import GroupSampler, LazyMemmapStorage, LazyTensorStorage, ListStorage, ReplayBuffer

batch = Trajectories.from_lists(
    ids=[[4, 5, 6, 7], [4, 5, 8]],
    mask=[[0, 0, 1, 1], [0, 0, 1]],
    log_probs=[[0, 0, -0.5, -0.25], [0, 0, -2.0]],
    reward=[1.0, 0.0],
    group=["a", "a"],
)
assert group_advantages(batch, scale=False).tolist() == [0.5, -0.5]
assert batch.to_padded(0).tokens.tolist() == [[4, 5, 6, 7], [4, 5, 8, 0]]
assert batch[[1, 0]].tokens.ids.tolist() == [4, 5, 8, 4, 5, 6, 7]
assert audit(batch).findings == []

for storage in (ListStorage(8), LazyTensorStorage(8), LazyMemmapStorage(8, path=sys.argv[1])):
    with ReplayBuffer(storage, GroupSampler()) as buffer:
        buffer.extend(batch)
        assert buffer.sample(1) == batch
with ReplayBuffer.open(sys.argv[1], readonly=True) as buffer:
    assert buffer[:] == batch
print(f"ran from {sys.modules['llm_data'].__file__}")
