"""Users' files: conversations in, trajectories in and out."""

from llm_data.files.arrow import from_arrow, to_arrow
from llm_data.files.dataset import TrajectoryDataset, collate
from llm_data.files.indexed import IndexedDataset, write_indexed
from llm_data.files.jsonl import write_jsonl
from llm_data.files.tables import iter_trajectories, read_trajectories, write_trajectories

__all__ = [
    "IndexedDataset",
    "TrajectoryDataset",
    "collate",
    "from_arrow",
    "iter_trajectories",
    "read_trajectories",
    "to_arrow",
    "write_indexed",
    "write_jsonl",
    "write_trajectories",
]
