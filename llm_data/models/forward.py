"""One forward pass of a user's model, with some of its parts replaced.

The pass goes through the outermost wrapper, so DDP, FSDP2 and PEFT see an ordinary call and the head runs
inside it. Whatever is swapped is put back before the call returns, and swapped again while backward
recomputes a checkpointed layer.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from llm_data.extras import require
from llm_data.kernels.devices import upload
from llm_data.models import rotary
from llm_data.models.mixing import Mixer, mixing
from llm_data.models.parts import ModelParts
from llm_data.models.routes import Routing
from llm_data.models.shortcuts import Shortcuts
from llm_data.models.swapping import in_eval_mode, swapped
from llm_data.models.tower import ImageInputs, showing

Head = Callable[[Callable[[Tensor], Tensor], Tensor], Tensor]
"""From the head's own forward and the hidden state of every slot, to whatever the pass should give."""

# Where transformers and torch's checkpoint_wrapper keep the function that checkpoints a layer.
_CHECKPOINTERS = ("_gradient_checkpointing_func", "checkpoint_fn")


@dataclass(frozen=True, slots=True)
class Inputs:
    """What a pass reads, on any device, and how it runs. A slot is an index into the flattened ids."""

    ids: Tensor
    """[B, L] The ids. Under a mixer B is 1."""
    _: KW_ONLY
    position_ids: Tensor | None = None
    """[B, L], or [axes, B, L] for a model that gives images positions on several axes."""
    images: ImageInputs | None = None
    rope_lengths: Tensor | None = None
    """[B, L] The row length that each slot's rotary frequencies are for, if they depend on it."""
    mixer: Mixer | None = None
    dropout: bool = False
    """Leave the model in its own mode. Otherwise it computes as in eval mode, but still checkpoints."""
    routers: Mapping[nn.Module, int] = field(default_factory=dict)
    """The routers whose logits are wanted, each with the place of those among its outputs."""
    routing: Routing | None = None
    """Records the experts that are chosen, or forces them."""
    shortcuts: Shortcuts | None = None


class Outputs(NamedTuple):
    values: Tensor
    """The model's [slots, V] logits, or what the given head gave."""
    hidden: Tensor | None
    """[slots, H] What the given head read."""
    router_logits: list[Tensor]
    """[slots, experts] for each call of a router, in order."""


def forward(parts: ModelParts, inputs: Inputs, head: Head | None = None) -> Outputs:
    """Run the model, with ``head`` in place of its own head and all that follows it, if one is given."""
    swaps = _Swaps(parts, inputs)
    with swaps.applied(parts.modules):
        if head is not None:
            return Outputs(*_through_head(parts, inputs, head), swaps.router_logits)
        output = call(parts, inputs)
    logits = output if isinstance(output, Tensor) else output.logits
    return Outputs(_by_slot(logits, inputs), None, swaps.router_logits)


def call(parts: ModelParts, inputs: Inputs, **options: Any) -> Any:
    """The model's own output for these ids and positions."""
    ids = upload(inputs.ids, parts.device)
    if parts.core is None:
        return parts.model(ids)
    if inputs.position_ids is not None:
        options["position_ids"] = upload(inputs.position_ids, ids.device)
    options |= {"attention_mask": torch.ones_like(ids), "use_cache": False, "return_dict": True}
    if inputs.images is None:
        return parts.model(input_ids=ids, **options)
    with showing(parts, inputs.images, inputs.ids) as keywords:
        return parts.model(**keywords, **options)


def _through_head(parts: ModelParts, inputs: Inputs, head: Head) -> tuple[Tensor, Tensor]:
    own_head, own_forward, found = parts.head.forward, parts.core.forward, []
    sharded = parts.sharded
    output_type = require("transformers.modeling_outputs", "transformers").CausalLMOutput

    def head_forward(hidden: Tensor) -> Tensor:
        # Copies, as FSDP2 cannot hook a view.
        found.append(head(own_head, _by_slot(hidden, inputs))[None].clone())
        found.append(hidden.clone() if sharded else hidden)
        return found[0]

    def core_forward(*args: Any, **kwargs: Any) -> Any:
        # The model goes on to scale our result as if it were logits, so its own output is dropped.
        # Ours takes its place, because DDP and FSDP2 start their backward from what is returned.
        own_forward(*args, **kwargs)
        result, hidden = found
        return output_type(logits=result, hidden_states=(hidden,))

    uncompiled = torch.compiler.disable(head_forward)
    with swapped(parts.head, "forward", uncompiled), swapped(parts.core, "forward", core_forward):
        output = call(parts, inputs)
    result = output.logits
    if result is not found[0]:  # FSDP2's output_dtype may have rounded it, or a hook scaled it as logits
        result = depending_on(found[0], result)
    return result[0], _by_slot(output.hidden_states[0], inputs)


def depending_on(value: Tensor, other: Tensor) -> Tensor:
    """``value``, whose backward also passes through ``other`` and so runs the wrappers' hooks there."""
    return value + other[:0].sum().to(value)


def _by_slot(values: Tensor, inputs: Inputs) -> Tensor:
    """Flatten [B, L, ...] to one entry a slot. Prompt tuning puts virtual tokens first, and those go."""
    width = inputs.ids.shape[1]
    return (values if values.shape[1] == width else values[:, -width:]).flatten(0, 1)


class _Swaps:
    """The changes to a model for one pass. Its checkpointed layers keep this for their recomputation."""

    def __init__(self, parts: ModelParts, inputs: Inputs) -> None:
        self.parts, self.inputs = parts, inputs
        self.router_logits: list[Tensor] = []
        self.in_place = self.in_checkpoint = False

    @contextmanager
    def applied(self, modules: list[nn.Module]) -> Iterator[None]:
        inputs = self.inputs
        with self.parts.lock, ExitStack() as stack:
            stack.enter_context(swapped(self, "in_place", True))
            for module in self._must_recompute_alike(modules) if torch.is_grad_enabled() else ():
                guarded = functools.partial(self._outside_other_checkpoints, module, module.forward)
                stack.enter_context(swapped(module, "forward", guarded))
            if inputs.mixer is not None:
                stack.enter_context(mixing(self.parts, inputs.mixer))
            if not inputs.dropout:
                training = [m for m in modules if m.training and not _checkpoints_in_training(m)]
                stack.enter_context(in_eval_mode(training))
            if inputs.rope_lengths is not None:
                for module in self.parts.rotaries:
                    rotate = rotary.by_length(module.forward, inputs.rope_lengths)
                    stack.enter_context(swapped(module, "forward", rotate))
            if inputs.routing is not None:
                stack.enter_context(inputs.routing.applied())
            if inputs.shortcuts is not None:
                stack.enter_context(inputs.shortcuts.applied(modules, lambda: self.in_checkpoint))
            for router, index in inputs.routers.items():
                route = functools.partial(self._route, router.forward, index)
                stack.enter_context(swapped(router, "forward", route))
            for module in modules:
                for name in vars(module).keys() & _CHECKPOINTERS:
                    checkpoint = functools.partial(self._checkpoint, module, vars(module)[name])
                    stack.enter_context(swapped(module, name, checkpoint))
            yield

    def _must_recompute_alike(self, modules: list[nn.Module]) -> Iterator[nn.Module]:
        """The modules that would compute something else, in silence, if backward ran them without us."""
        if self.inputs.mixer is not None:
            yield from self.parts.recurrent_layers
        if self.inputs.routing is not None:
            yield from self.inputs.routing.routers
        if not self.inputs.dropout:
            yield from (m for m in modules if m.training and isinstance(m, nn.Dropout) and m.p)

    def _outside_other_checkpoints(
        self, module: nn.Module, own: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """A reentrant checkpoint turns forward-mode AD off. Any other notices a difference by itself."""
        if not (torch.is_grad_enabled() or self.in_checkpoint or torch._C._is_fwd_grad_enabled()):
            raise RuntimeError(
                f"{type(module).__name__} runs inside a checkpoint that would recompute it differently. "
                "Turn on checkpointing through the model's own method, or torch's checkpoint_wrapper."
            )
        return own(*args, **kwargs)

    def _route(self, own: Callable[..., Any], index: int, /, *args: Any, **kwargs: Any) -> Any:
        output = own(*args, **kwargs)
        self.router_logits.append(_as_tuple(output)[index])
        return output

    def _checkpoint(
        self, module: nn.Module, own: Callable[..., Any], layer: Callable[..., Any], /, *args: Any, **kw: Any
    ) -> Any:
        """Router logits leave as further outputs, since a reentrant checkpoint gives no others a gradient."""
        own_outputs: int | slice = 0
        routed = 0

        def run(*args: Any, **kwargs: Any) -> Any:
            nonlocal own_outputs, routed
            with (
                nullcontext() if self.in_place else self.applied(list(module.modules())),
                in_eval_mode([] if self.inputs.dropout else [module]),
                swapped(self, "router_logits", []),
                swapped(self, "in_checkpoint", True),
            ):
                output = layer(*args, **kwargs)
                routed = len(self.router_logits)
                own_outputs = slice(len(output)) if isinstance(output, tuple) else 0
                return (*_as_tuple(output), *self.router_logits) if routed else output

        output = own(run, *args, **kw)
        if not routed:
            return output
        self.router_logits.extend(output[-routed:])
        return output[own_outputs]


def _checkpoints_in_training(module: nn.Module) -> bool:
    """Whether eval mode would stop this module from checkpointing. It gets that mode inside the checkpoint.

    transformers sets the flag on a model as well as on its layers, but only the innermost act on it.
    """
    if not vars(module).get("gradient_checkpointing") or not torch.is_grad_enabled():
        return False
    return not any(vars(m).get("gradient_checkpointing") for m in module.modules() if m is not module)


def _as_tuple(output: Any) -> tuple[Any, ...]:
    return output if isinstance(output, tuple) else (output,)
