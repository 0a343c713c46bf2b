"""The tree as a model meets it: a mask for its attention layers, and a walk for its recurrent ones."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor, nn

from llm_data.kernels.devices import upload
from llm_data.models.mixing import Mixer, Options, Rule, StandInMask, earliest_seen
from llm_data.models.recurrent import Site, Step
from llm_data.scoring import chains
from llm_data.scoring.attention.interface import attend
from llm_data.scoring.attention.tree import TreeMask
from llm_data.scoring.carry import Carry


class TreeMixer(Mixer):
    """Lets each slot see its ancestors alone.

    Args:
        carry: For a piece of a larger tree, what lies above and below it.
        exit: The slot that the pieces below go on from, if there are any.
        bidirectional: The attention layers in which a slot also sees as many later ones as ``ahead`` says.
    """

    def __init__(
        self,
        tree: TreeMask,
        carry: Carry | None = None,
        exit: int | None = None,
        bidirectional: Collection[nn.Module] = (),
        ahead: Tensor | None = None,
    ) -> None:
        self.tree, self.carry, self.exit = tree, carry or Carry(), exit
        self.bidirectional, self.ahead = bidirectional, ahead

    def mask(self, rule: Rule | None, device: torch.device) -> StandInMask:
        """The model's rule is applied to depths, which are the tokens' indices in their rows."""
        tree = self.tree
        if rule is not None and (earliest := earliest_seen(rule, int(tree.depths.max()) + 1, device)).any():
            tree = TreeMask(tree.ends, tree.depths, earliest[tree.depths])
        return _TreeAttention(tree, self)

    def recur(self, site: Site, step: Step, inputs: Sequence[Tensor]) -> Tensor:
        plan = self.tree.plan(chains.schedule, inputs[0].device, () if self.exit is None else (self.exit,))
        roots = -min(plan.parents)
        output, kept = chains.walk(
            plan, step, inputs, self.carry.above[-1][site] * roots if self.carry.above else ()
        )
        return output if self.exit is None else self.carry.hand_down(site, tuple(kept), output)


class _TreeAttention(StandInMask):
    def __init__(self, tree: TreeMask, mixer: TreeMixer) -> None:
        self.tree, self.carry, self.exit, self.bidirectional = (
            tree,
            mixer.carry,
            mixer.exit,
            mixer.bidirectional,
        )
        self.both_ways = TreeMask(tree.ends, tree.depths, tree.earliest, ahead=mixer.ahead)

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        tree = self.both_ways if layer in self.bidirectional else self.tree
        output = attend(query, key, value, tree, options, [above[layer] for above in self.carry.above])
        if self.exit is None:
            return output
        path = self.tree.plan(_path_to, self.exit, key.device)
        return self.carry.hand_down(layer, (key.index_select(2, path), value.index_select(2, path)), output)


def _path_to(tree: TreeMask, slot: int, device: torch.device) -> Tensor:
    return upload((tree.ends[: slot + 1] > slot).nonzero()[:, 0], device)
