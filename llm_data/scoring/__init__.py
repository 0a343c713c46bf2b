"""Log-probs of a batch under a model: exact, without padding, each shared prefix computed once."""

from llm_data.scoring.gather import gather_scores
from llm_data.scoring.packed import Packed, pack
from llm_data.scoring.probe import SlowScoringWarning
from llm_data.scoring.scores import Scores, score

__all__ = ["Packed", "Scores", "SlowScoringWarning", "gather_scores", "pack", "score"]
