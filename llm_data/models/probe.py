"""Which fast paths are exact for a model, found by trying them on a few tokens, and never by its name.

Rows can share a sequence if the model's tokens meet only where a ``Mixer`` takes over, it takes its
positions as given, and its logits then match its own. The head can be replaced if all that follows it is a
scale and a soft cap. A result lasts until the model's modules, the floats of its config or the hooks on its
logits change.
"""

import warnings
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from llm_data.models.forward import Inputs, forward
from llm_data.models.logits import LogitTransform
from llm_data.models.mixing import StandInMask
from llm_data.models.parts import ModelParts, unwrap
from llm_data.models.routers import Routers, find_routers
from llm_data.models.routes import RouteSites, find_route_sites
from llm_data.models.shortcuts import Shortcuts, finding_tail
from llm_data.models.swapping import evaluating, swapped
from llm_data.models.trial import CLEAN, DEPTHS, POISONED, ROWS, TrialMixer
from llm_data.precision import matmul_dtype

T = TypeVar("T")


@dataclass(frozen=True, slots=True, kw_only=True)
class Capabilities:
    """What a model allows. Each obstacle is a clause for a message, or None if there is none."""

    vocab_size: int
    eps: float
    """The precision of the coarsest dtype that its logits pass through."""
    tree_obstacle: str | None
    """Why it cannot run under a ``Mixer``, with many rows in one sequence."""
    head_obstacle: str | None
    """Why its head cannot be replaced."""
    cache_obstacle: str | None = None
    """Why even its own cache would give other logits than a whole pass."""
    logit_transform: LogitTransform | None = None
    """What follows the head, if that can be replaced."""
    recurrent: bool = False
    """Whether a ``Mixer`` is handed recurrent steps."""
    advances: bool = False
    """Whether each of those steps gives the same by ``Step.advance``."""
    carries: bool = False
    """Whether a pass can go on from an earlier one's keys and states, which needs each layer to run once."""
    tail: tuple[str, ...] = ()
    """The names of the modules that a tree needs only at the slots that the head reads."""
    max_positions: int | None = None
    """How many positions it has, if it looks them up in a table."""

    @property
    def tree(self) -> bool:
        return self.tree_obstacle is None


_known: WeakKeyDictionary[nn.Module, tuple[Any, dict[Any, Any]]] = WeakKeyDictionary()


def capabilities_of(parts: ModelParts) -> Capabilities:
    """Probe the model on first sight. One that is not a causal language model is refused."""
    return remembered(parts, _probe)


def routers_of(parts: ModelParts) -> Routers:
    """Probe the model for its routers, which takes one more pass on first sight."""
    return remembered(parts, _probe_routers)


def route_sites_of(parts: ModelParts) -> RouteSites:
    """Probe the model for the places where it picks experts, which takes one more pass on first sight."""
    return remembered(parts, _probe_route_sites)


def remembered(parts: ModelParts, probe: Callable[[ModelParts], T], key: Hashable = None) -> T:
    """What ``probe`` finds, in eval mode and with no gradients. It is kept under ``key``, or under itself."""
    with parts.lock:
        return _remembered(parts, probe, key or probe)


def _remembered(parts: ModelParts, probe: Callable[[ModelParts], T], key: Hashable) -> T:
    floats = [x for config in parts.configs for x in vars(config).values() if isinstance(x, float)]
    replaced = ["forward" in vars(layer) for layer in parts.recurrent_layers]  # as by a hub kernel
    # Our head drops what these hooks return, so the logit transform must include it.
    on_logits = [
        list(m._forward_hooks) for m in (parts.head, parts.core, parts.model) if isinstance(m, nn.Module)
    ]
    structure = ([type(module) for module in parts.modules], floats, replaced, on_logits)
    known = _known.get(parts.model)
    if known is None or known[0] != structure:
        known = _known[parts.model] = structure, {}
    if key not in known[1]:
        with evaluating(parts.model), torch.compiler.set_stance("force_eager"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            # Past DDP, whose forward would wait for the other ranks.
            known[1][key] = probe(ModelParts(unwrap(parts.model)))
    result: T = known[1][key]
    return result


def _probe_routers(parts: ModelParts) -> Routers:
    return find_routers(parts, _trial_ids(parts)[None])


def _probe_route_sites(parts: ModelParts) -> RouteSites:
    ids = _trial_ids(parts)
    return find_route_sites(parts, lambda: forward(parts, Inputs(ids[None])), len(ids))


def _probe(parts: ModelParts) -> Capabilities:
    trial = _Trial(parts)
    vocab_size = trial.logits.shape[-1]
    if parts.core is None:
        reason = "that is not a transformers model"
        return Capabilities(vocab_size=vocab_size, eps=trial.eps, tree_obstacle=reason, head_obstacle=reason)
    cache_obstacle = trial.cache_obstacle()
    tree_obstacle = cache_obstacle or obstacle_to(parts, trial.check_tree)
    sound_tail = not tree_obstacle and trial.tail and not obstacle_to(parts, trial.check_tail)
    head_obstacle = obstacle_to(parts, trial.fit_logit_transform)
    return Capabilities(
        vocab_size=vocab_size,
        eps=trial.eps,
        tree_obstacle=tree_obstacle,
        head_obstacle=head_obstacle,
        cache_obstacle=cache_obstacle,
        logit_transform=trial.logit_transform,
        recurrent=trial.mixer.recurred,
        advances=trial.mixer.recurred and trial.mixer.advance_error <= max(1e-3, 8 * trial.eps),
        carries=tree_obstacle is None and len(set(trial.mixer.sites)) == len(trial.mixer.sites),
        tail=tuple(trial.tail) if sound_tail else (),
        max_positions=learned_positions(parts, vocab_size),
    )


def learned_positions(parts: ModelParts, vocab_size: int) -> int | None:
    """The config's limit, if a table of that size holds the model to it. A rotary model can run past it."""
    limit: int | None = getattr(parts.core.config, "max_position_embeddings", None)
    tables = (m for m in parts.modules if isinstance(m, nn.Embedding) and m.num_embeddings != vocab_size)
    table = next((m for m in tables if m.num_embeddings - getattr(m, "offset", 0) == limit), None)
    if limit is None or table is None:
        return None
    return limit if table.padding_idx is None else limit - table.padding_idx - 1  # RoBERTa starts after it


def obstacle_to(parts: ModelParts, check: Callable[[], None]) -> str | None:
    """Why ``check`` fails, as a clause for a message, or None if it passes."""
    try:
        check()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a model may fail in any way on an input that it was not written for
        getattr(parts.model, "reset_iter_state", lambda: None)()  # FSDP2, after an abandoned forward
        if StandInMask.__name__ in str(error) or "TrialMask" in str(error):  # it took our mask for a tensor
            return "its attention works on the mask by itself"
        return (
            str(error) if isinstance(error, NotImplementedError) else f"the fast path raised {error!r:.200}"
        )
    return None


def _trial_ids(parts: ModelParts) -> Tensor:
    embedding = None if parts.core is None else parts.core.get_input_embeddings()
    vocab_size: int = getattr(embedding, "num_embeddings", 2)
    return (torch.arange(len(DEPTHS)) + vocab_size // 3) % vocab_size


class _Trial:
    """A model's plain logits on the trial rows. Each check raises NotImplementedError with its reason."""

    def __init__(self, parts: ModelParts) -> None:
        if parts.core is not None and (parts.head is None or parts.core.config.is_encoder_decoder):
            raise TypeError(f"This needs a causal language model with its head, which {parts.name} is not")
        self.parts, self.ids, self.mixer = parts, _trial_ids(parts), TrialMixer()
        self.rows = self.ids[torch.tensor(ROWS)]
        self.adapters = getattr(parts.model, "peft_config", {}).values()
        self.head_outputs: list[Tensor] = []
        self.tail: list[str] = []
        self.logit_transform: LogitTransform | None = None
        with ExitStack() as stack:
            if isinstance(parts.head, nn.Module):
                stack.enter_context(swapped(parts.head, "forward", self._recorded(parts.head.forward)))
            self.logits = forward(parts, Inputs(self.rows)).values
        dtypes = [self.logits.dtype, matmul_dtype(self.logits), *(x.dtype for x in self.head_outputs)]
        self.eps = max(torch.finfo(dtype).eps for dtype in dtypes)
        if self._differ_at_one_shape(self.logits[12:15], self.logits[:3]):
            raise ValueError(f"{parts.name} is not causal: a token's logits change with the tokens after it")

    def _differ_at_one_shape(self, got: Tensor, expected: Tensor) -> bool:
        """Passes of one shape round alike, so this sees a wrong position even in 16 bits."""
        return differ(got, expected, max(1e-4, 2 * self.eps))

    def _recorded(self, own: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def record(*args: Any, **kwargs: Any) -> Tensor:
            output = own(*args, **kwargs)
            self.head_outputs.append(output.clone())
            return output

        return record

    def cache_obstacle(self) -> str | None:
        # The trial rows do not hold what such an adapter looks for.
        if any(getattr(x, "alora_invocation_tokens", None) for x in self.adapters):
            return "its adapter searches the whole input"
        numbered = Inputs(self.rows, position_ids=torch.arange(len(ROWS[0])).expand_as(self.rows))
        given: list[Tensor] = []  # stays empty if the model takes no position ids
        obstacle_to(self.parts, lambda: given.append(forward(self.parts, numbered).values))
        if given and self._differ_at_one_shape(given[0], self.logits):
            return "it numbers positions in a way of its own"  # RoBERTa skips pads, but its cache counts them
        return None

    def check_tree(self) -> None:
        """A NaN in one branch shows any path between tokens but the mixer, however faint its weights."""
        if any(x.is_prompt_learning for x in self.adapters):  # it may be switched off during the trial
            raise NotImplementedError("its adapter adds tokens to the input")
        with (
            self.parts.core.get_input_embeddings().register_forward_hook(_poison),
            finding_tail(self.parts, self.mixer.sites, len(DEPTHS)) as self.tail,
            _CountsSlots() as counter,
        ):
            logits = forward(self.parts, self._on_tree(self.mixer)).values[CLEAN]
        if logits.isnan().any():
            raise NotImplementedError("its tokens also meet outside attention and the known recurrent layers")
        if counter.seen:
            raise NotImplementedError("it counts positions by itself")
        self._require_own(logits)

    def check_tail(self) -> None:
        shortcuts = Shortcuts(
            [self.parts.core.get_submodule(name) for name in self.tail], torch.tensor(CLEAN)
        )
        self._require_own(forward(self.parts, self._on_tree(TrialMixer(), shortcuts)).values[CLEAN])

    def _on_tree(self, mixer: TrialMixer, shortcuts: Shortcuts | None = None) -> Inputs:
        return Inputs(self.ids[None], position_ids=torch.tensor([DEPTHS]), mixer=mixer, shortcuts=shortcuts)

    def _require_own(self, logits: Tensor) -> None:
        if differ(logits, self.logits[: len(CLEAN)], max(2e-3, 8 * self.eps)):
            raise NotImplementedError("its logits on a tree differ from its own")

    def fit_logit_transform(self) -> None:
        """Read the slope and the ceiling of what follows the head, then test them on the real logits."""
        device = self.logits.device
        widest = torch.float32 if device.type == "mps" else torch.float64
        ramp = torch.tensor([[[2.0**-20, 2.0**40]]], dtype=widest, device=device)
        with swapped(self.parts.head, "forward", lambda _: ramp):
            low, high = forward(self.parts, Inputs(self.ids[None, :1])).values[0].tolist()
        transform = LogitTransform(low * 2.0**20, high if high < low * 2.0**59 else None)
        real = [x[:, -len(ROWS[0]) :].flatten(0, 1) for x in self.head_outputs]
        if (
            ramp[0, 0, 0] != 2.0**-20
            or [x.shape for x in real] != [self.logits.shape]
            or differ(transform(real[0]), self.logits, 16 * max(self.eps, 1e-6))
        ):
            raise NotImplementedError("it does more to its logits than scale and cap them")
        self.logit_transform = transform


def _poison(module: nn.Module, inputs: Any, embedded: Tensor) -> Tensor:
    embedded = embedded.clone()
    embedded[:, POISONED] = torch.nan
    return embedded


class _CountsSlots(TorchFunctionMode):
    """Notices a model numbering its input, whose effect may start only thousands of tokens in."""

    seen = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.seen |= func is torch.arange and len(result) == len(DEPTHS)
        self.seen |= func in (torch.cumsum, Tensor.cumsum) and result.shape == (1, len(DEPTHS))
        return result


def differ(got: Tensor, expected: Tensor, tolerance: float) -> bool:
    """Whether the mean error is over ``tolerance`` times the mean logit. Ids ruled out must be the same."""
    got, expected = got.cpu().double(), expected.cpu().double()
    ruled_out = expected < -1e9
    error = (got - expected)[~ruled_out].abs().mean()
    return bool(error > tolerance * expected[~ruled_out].abs().mean() or ((got < -1e9) != ruled_out).any())
