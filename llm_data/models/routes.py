"""Recording the experts that a mixture chooses for each token, and making it choose them again.

A router picks its experts with a top-k, and works out their weights from the result. So that one call is all
that we take over: given other experts and their own scores, the router weighs them in its own way, and its
gradient is that of a pass in which it had chosen them.
"""

import functools
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from llm_data.kernels.devices import upload
from llm_data.models.parts import ModelParts
from llm_data.models.swapping import swapped

_TOP_K = (torch.topk, Tensor.topk)


class RouteSite(NamedTuple):
    module: int
    """The router's index in the core's ``modules()``."""
    call: int
    """How many top-ks its forward makes before the one that picks experts, as to pick groups of them."""
    layer: int
    """The number in its name, which counts the dense layers too."""
    experts: int


@dataclass(frozen=True, slots=True)
class RouteSites:
    """Where a model picks experts, in the order of its calls."""

    sites: tuple[RouteSite, ...] = ()
    top_k: int = 0

    def __len__(self) -> int:
        return len(self.sites)


class Routing:
    """The experts of one pass.

    Args:
        forced: [slots, routers, k] The experts to take. Where one is -1, that router chooses for itself.
    """

    def __init__(self, parts: ModelParts, sites: RouteSites, forced: Tensor | None = None) -> None:
        modules = list(parts.core.modules())
        self.routers: list[nn.Module] = [modules[site.module] for site in sites.sites]
        self._sites, self._forced = sites.sites, None if forced is None else upload(forced, parts.device)
        self._chosen: dict[int, Tensor] = {}

    @contextmanager
    def applied(self) -> Iterator[None]:
        with ExitStack() as stack:
            for number, router in enumerate(self.routers):
                route = torch.compiler.disable(functools.partial(self._route, number, router.forward))
                stack.enter_context(swapped(router, "forward", route))
            yield

    def chosen(self) -> Tensor:
        """[slots, routers, k] The experts that the last call took, as int16."""
        device = self._chosen[0].device
        return torch.stack([self._chosen[n].to(device, torch.int16) for n in range(len(self._sites))], 1)

    def _route(self, number: int, own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with _TopK(functools.partial(self._pick, number)):
            return own(*args, **kwargs)

    def _pick(self, number: int, call: int, scores: Tensor, unmasked: Tensor, own: Any) -> Any:
        if call != self._sites[number].call:
            return own
        if self._forced is not None:
            forced = self._forced[:, number].to(own.indices).view_as(own.indices)
            known = (forced >= 0).all(-1, keepdim=True)
            experts = torch.where(known, forced, own.indices)
            own = type(own)((torch.where(known, unmasked.gather(-1, experts), own.values), experts))
        self._chosen[number] = own.indices.flatten(0, -2)
        return own


class _TopK(TorchFunctionMode):
    """Hands each top-k to ``pick``: its number, its scores, those before any mask, and its result.

    A router that picks groups first masks the other groups' scores, and a forced expert may lie in one.
    """

    def __init__(self, pick: Callable[[int, Tensor, Tensor, Any], Any]) -> None:
        self.pick, self.calls = pick, 0
        self.masked: tuple[Tensor, Tensor] | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (torch.masked_fill, Tensor.masked_fill):
            self.masked = result, args[0]
        elif func in _TOP_K:
            scores, self.calls = args[0] if args else kwargs["input"], self.calls + 1
            unmasked = self.masked[1] if self.masked and self.masked[0] is scores else scores
            return self.pick(self.calls - 1, scores, unmasked, result)
        return result


def find_route_sites(parts: ModelParts, run: Callable[[], object], tokens: int) -> RouteSites:
    """Watch ``run``, a pass of that many tokens, for modules whose last top-k has one row for each token."""
    if parts.core is None:
        return RouteSites()
    named = list(parts.core.named_modules())
    running: list[list[tuple[torch.Size, torch.Size]]] = [[]]
    found: list[tuple[RouteSite, int]] = []

    def note(call: int, scores: Tensor, unmasked: Tensor, own: Any) -> Any:
        running[-1].append((scores.shape, own.indices.shape))
        return own

    def leave(number: int, *_: Any) -> None:
        if calls := running.pop():
            (*leading, experts), (*rows, top_k) = calls[-1]
            # Sparse attention picks among keys, of which there are as many as tokens.
            if leading == rows and (rows == [tokens] or (rows == [1, tokens] and experts != tokens)):
                layer = re.search(r"\.(\d+)\.", named[number][0])
                found.append(
                    (RouteSite(number, len(calls) - 1, int(layer[1]) if layer else -1, experts), top_k)
                )

    with ExitStack() as stack:
        for number, (_, module) in enumerate(named):
            stack.enter_context(module.register_forward_pre_hook(lambda *_: running.append([])))
            stack.enter_context(module.register_forward_hook(functools.partial(leave, number)))
        with _TopK(note):
            run()
    sites, sizes = tuple(site for site, _ in found), {top_k for _, top_k in found}
    # A row records one k for all layers, and one choice for each router.
    usable = len(sizes) == 1 and len({site.module for site in sites}) == len(sites)
    return RouteSites(sites, sizes.pop()) if usable else RouteSites()
