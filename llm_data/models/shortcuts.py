"""Work that a large pass can save when all that it gives comes through the head.

A model's *tail* is the modules that run after its tokens last meet, such as the last layer's MLP. They are
needed only at the slots that the head reads, which in a long prompt or an agent's episode are few.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from llm_data.kernels.devices import upload
from llm_data.models.norms import is_rms_norm, rms_norm
from llm_data.models.parts import ModelParts
from llm_data.models.swapping import swapped

# With fewer slots, fewer unread ones, or a smaller embedding, a shortcut costs about what it saves.
_LEAST_SLOTS, _LEAST_UNREAD_SHARE, _LEAST_EMBEDDING = 512, 1 / 8, 2**22
# Their hooks move, cast or gather tensors, and make nothing of the values.
_LIBRARIES = ("torch.", "transformers.", "accelerate.", "peft.", "llm_data.")


@dataclass(frozen=True, slots=True)
class Shortcuts:
    """Those that one pass takes."""

    tail: Sequence[nn.Module] = ()
    read: Tensor | None = None
    """The slots at which the tail runs, each once. It gives 0 at the others."""
    norms: Sequence[nn.Module] = ()
    """The RMS norms to fuse."""
    embedding: nn.Module | None = None
    """One that is tied to the head. Its gradient goes, sparse, into the head's, with no table of zeros."""

    @classmethod
    def of(cls, parts: ModelParts, tail: Sequence[str], read: Tensor, slots: int) -> "Shortcuts | None":
        """For a pass whose head reads these of its slots. A compiled model would compile again for each."""
        if slots < _LEAST_SLOTS or parts.core is None:
            return None
        if any(m._compiled_call_impl or "_orig_mod" in m._modules for m in parts.modules):
            return None
        read, embedding = read.unique(), parts.core.get_input_embeddings()
        few = 0 < len(read) <= slots - max(_LEAST_SLOTS, slots * _LEAST_UNREAD_SHARE)
        tied = isinstance(embedding, nn.Embedding) and embedding.weight is getattr(parts.head, "weight", None)
        sparse = tied and embedding.weight.is_cpu and embedding.weight.numel() >= _LEAST_EMBEDDING
        return cls(
            [parts.core.get_submodule(name) for name in tail] if few and not _watched(parts) else (),
            read,
            list(filter(is_rms_norm, parts.modules)),
            embedding if sparse and not (parts.sharded or embedding.scale_grad_by_freq) else None,
        )

    @contextmanager
    def applied(self, modules: Iterable[nn.Module], in_our_checkpoint: Callable[[], bool]) -> Iterator[None]:
        """Take those that lie among ``modules``. Inside our checkpoints, recomputation takes them too."""

        def either(
            short: Callable[..., Tensor], module: nn.Module, own: Any, *args: Any, **kwargs: Any
        ) -> Any:
            if kwargs or torch.compiler.is_compiling() or not (in_our_checkpoint() or _saves_plainly()):
                return own(*args, **kwargs)
            return short(module, own, *args)

        shorter = dict.fromkeys(self.norms, _fused_norm) | dict.fromkeys(self.tail, self._where_read)
        with ExitStack() as stack:
            if self.embedding is not None:
                stack.enter_context(swapped(self.embedding, "sparse", True))
            for module in shorter.keys() & modules:
                forward = functools.partial(either, shorter[module], module, module.forward)
                stack.enter_context(swapped(module, "forward", forward))
            yield

    def _where_read(self, module: Any, own: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        assert self.read is not None
        read = upload(self.read, x.device)
        output = own(x.index_select(1, read))
        whole = output.new_zeros(1, x.shape[1], output.shape[2])
        return whole.index_copy_(1, upload(read, output.device), output)


def _watched(parts: ModelParts) -> bool:
    """Whether a user's hook might read a state at a slot that the tail leaves out."""
    hooks = [
        *nn.modules.module._global_forward_pre_hooks.values(),
        *nn.modules.module._global_forward_hooks.values(),
    ]
    for module in parts.modules:
        if module is not parts.model and module is not parts.core:
            hooks += [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    return any(not str(getattr(hook, "__module__", "")).startswith(_LIBRARIES) for hook in hooks)


def _fused_norm(module: Any, own: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    plain = (
        type(x) is Tensor
        and type(module.weight) in (Tensor, nn.Parameter)
        and x.shape[-1] == len(module.weight)
    )
    return rms_norm(module.weight, module.variance_epsilon, x) if plain else own(x)


def _saves_plainly() -> bool:
    """False inside a checkpoint that is not reentrant, which insists that backward see the same shapes."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return True
    except RuntimeError:
        return False


@contextmanager
def finding_tail(parts: ModelParts, sites: Sized, slots: int) -> Iterator[list[str]]:
    """Watch a pass whose mixer adds to ``sites``. After it, the list has the tail's outermost modules."""
    calls: defaultdict[str, list[int]] = defaultdict(list)
    widths: dict[str, int] = {}

    def by_slot(x: Any) -> bool:
        return isinstance(x, Tensor) and x.shape[:-1] == (1, slots)

    def enter(name: str, *_: Any) -> None:
        calls[name].append(len(sites))

    def leave(name: str, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if len(args) == 1 and not kwargs and by_slot(args[0]) and by_slot(output):
            widths[name] = output.shape[-1]

    tail: list[str] = []
    with ExitStack() as stack:
        for name, module in parts.core.named_modules():
            if _dense(module, parts.head):
                stack.enter_context(module.register_forward_pre_hook(functools.partial(enter, name)))
                stack.enter_context(
                    module.register_forward_hook(functools.partial(leave, name), with_kwargs=True)
                )
        yield tail
    width = getattr(parts.core.config.get_text_config(), "hidden_size", None)
    found = [name for name in widths if calls[name] == [len(sites)] and widths[name] == width]
    tail += [name for name in found if not any(name.startswith(f"{outer}.") for outer in found)]


def _dense(module: nn.Module, head: nn.Module) -> bool:
    """Experts are left alone: one that got no token would get no gradient, which DDP and FSDP2 wait for."""
    inside = list(module.modules())
    if head in inside or any(isinstance(m, nn.ModuleList) for m in inside):
        return False
    return max((p.ndim for p in module.parameters()), default=0) == 2
