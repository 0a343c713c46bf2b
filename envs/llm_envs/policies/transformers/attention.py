"""Attention for a step whose tokens, from many sequences, are laid end to end.

The model's own mask rule (causal, sliding, chunked) is applied to each token's index in its sequence.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from llm_data.kernels.devices import upload
from llm_data.models.mixing import Mixer, Options, Rule, StandInMask
from llm_data.models.recurrent import Site, Step
from llm_envs.policies.transformers.cpu.launch import ONLY_AVX2, bits_of, kernel, openmp, readable
from llm_envs.policies.transformers.images import Lookahead
from llm_envs.policies.transformers.plan import FEW_QUERIES, Bucket, Plan

Recurrence = Callable[[Step, Sequence[torch.Tensor]], torch.Tensor]


class DecodeStep(Mixer):
    """One forward pass: where its keys go, which keys its queries read, and who runs its recurrent layers."""

    def __init__(
        self,
        plan: Plan,
        store: list[torch.Tensor],
        capacity: int,
        recurrence: Recurrence | None = None,
        lookahead: Lookahead | None = None,
    ) -> None:
        self._store, self._capacity, self._recurrence = store, capacity, recurrence
        self.lookahead, self._layers_seen = lookahead, 0
        self._nodes, self.buckets, self.order = plan.nodes, plan.buckets, plan.order
        self.one_token_each = plan.one_token_each
        self.few_queries = all(bucket.queries.shape[1] <= FEW_QUERIES for bucket in plan.buckets)

    def mask(self, rule: Rule | None, device: torch.device) -> StandInMask:
        return _Mask(self, rule)

    def recur(self, site: Site, step: Step, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
        assert self._recurrence is not None
        return self._recurrence(step, inputs)

    def remember(self, key: torch.Tensor, value: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Store the next layer's new keys and values, and return all it has, as [1, head, node, dim]."""
        first = 2 * self._layers_seen
        self._layers_seen += 1
        return self._write(first, key), self._write(first + 1, value)

    def _write(self, index: int, new: torch.Tensor) -> torch.Tensor:
        if index == len(self._store):
            self._store.append(new[:, :, :0])
        held = self._store[index]
        if (length := held.shape[2]) < self._capacity:  # In memory, the heads of a node lie together.
            self._store[index] = new.new_empty(1, self._capacity, new.shape[1], new.shape[3]).transpose(1, 2)
            self._store[index][:, :, :length] = held
        return self._store[index].index_copy_(2, upload(self._nodes, new.device), new)


class _Mask(StandInMask):
    """The attention of all the layers that follow one rule."""

    def __init__(self, step: DecodeStep, rule: Rule | None) -> None:
        self._step, self._rule = step, rule
        self._masks: dict[tuple[Any, ...], torch.Tensor] = {}

    def attend(
        self,
        layer: torch.nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        options: Options,
    ) -> torch.Tensor:
        keys, values = self._step.remember(key, value)
        lookahead, buckets = self._step.lookahead, self._step.buckets
        ahead = lookahead.ahead if lookahead is not None and layer in lookahead.layers else None
        if not (self._step.few_queries and self._step.order.is_cpu and _suits(query, keys, values, options)):
            outputs = [self._gathered(bucket, query, keys, values, options, ahead) for bucket in buckets]
            joined = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
            return joined.index_select(0, upload(self._step.order, joined.device))[None]
        (_, heads, slots, key_dim), (_, key_heads, _, value_dim) = query.shape, value.shape
        output, first = query.new_empty(1, slots, heads, value_dim), 0
        attend = kernel("attention", query.dtype, key_dim, value_dim, heads // key_heads)
        reads = query.data_ptr(), query.stride(2), query.stride(1), keys.data_ptr(), values.data_ptr()
        writes = output.data_ptr(), slots, key_heads, bits_of(options.scale), self._step.order.data_ptr()
        for bucket in buckets:
            visible = self._visible(bucket, ahead)
            plan = bucket.nodes.data_ptr(), visible.data_ptr(), first, *visible.shape
            attend(torch.get_num_threads(), *reads, *writes, *plan)
            first += bucket.queries.numel()
        return output

    def _gathered(
        self,
        bucket: Bucket,
        query: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        options: Options,
        ahead: torch.Tensor | None,
    ) -> torch.Tensor:
        """[block * Q, head, dim] By torch, on a copy of the bucket's keys."""
        q, k, v = _take(query, bucket.queries), _take(keys, bucket.nodes), _take(values, bucket.nodes)
        blocks, heads, count, _ = q.shape
        shared_by = heads // k.shape[1]
        if q.is_cpu and q.itemsize < 4 and ONLY_AVX2:
            q, k, v = q.float(), k.float(), v.float()
        if few := count <= FEW_QUERIES:  # Heads that share keys become extra queries: no key is copied.
            q, repeats = q.reshape(blocks, k.shape[1], shared_by * count, -1), shared_by
        else:
            k, v, repeats = k.repeat_interleave(shared_by, 1), v.repeat_interleave(shared_by, 1), 1
        # On CUDA, SDPA may choose cuDNN, which plans anew for each shape, and keys grow at every step.
        # The switch that forbids it is global, so it would reach a trainer on another thread.
        if options.softcap is not None or options.sinks is not None or (few and not q.is_cpu):
            output = _unfused_attention(q, k, v, self._bias(bucket, repeats, q, ahead), options)
        else:
            causal = bucket.whole and not few and self._rule is None and ahead is None  # half the work
            bias = None if causal else self._bias(bucket, repeats, q, ahead)
            output = F.scaled_dot_product_attention(q, k, v, bias, is_causal=causal, scale=options.scale)
        return output.reshape(blocks, heads, count, -1).transpose(1, 2).flatten(0, 1).to(query.dtype)

    def _visible(self, bucket: Bucket, ahead: torch.Tensor | None) -> torch.Tensor:
        """[block, Q, K] Which keys each query sees."""
        if self._rule is None and self._step.one_token_each:  # A last token sees its whole path.
            return bucket.on_path
        if (name := (id(bucket), ahead is None)) not in self._masks:
            queries, keys = bucket.query_positions[:, :, None], bucket.key_positions[:, None]
            seen = (self._rule or torch.ge)(queries, keys)
            if ahead is not None:
                last = queries + upload(ahead, queries.device)[bucket.queries][:, :, None]
                seen = seen | ((queries < keys) & (keys <= last))
            self._masks[name] = (bucket.on_path & seen).contiguous()
        return self._masks[name]

    def _bias(
        self, bucket: Bucket, repeats: int, like: torch.Tensor, ahead: torch.Tensor | None
    ) -> torch.Tensor:
        """The additive mask of a bucket: [block, 1, repeats * Q, K]."""
        if (name := (id(bucket), ahead is None, repeats, like.dtype, like.device)) not in self._masks:
            bias = torch.where(self._visible(bucket, ahead).to(like.device), 0.0, -torch.inf).to(like.dtype)
            self._masks[name] = (torch.cat([bias] * repeats, 1) if repeats > 1 else bias)[:, None]
        return self._masks[name]


def _suits(query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, options: Options) -> bool:
    """Whether the CPU's kernel can serve a layer."""
    (_, heads, _, dim), (_, key_heads, _, key_dim), (_, value_heads, _, value_dim) = (
        x.shape for x in (query, keys, values)
    )
    plain = options.softcap is None and options.sinks is None and options.scale > 0
    alike = dim == key_dim and key_heads == value_heads and heads % key_heads == 0
    shaped = alike and query.stride(3) == 1 and dim % 8 == value_dim % 8 == 0
    return plain and shaped and all(map(readable, (query, keys, values))) and openmp() is not None


def _take(source: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    """[1, head, any, dim] at [block, n] gives [block, head, n, dim]."""
    taken = source[0].transpose(0, 1).index_select(0, upload(index.view(-1), source.device))
    return taken.view(*index.shape, *taken.shape[1:]).transpose(1, 2)


def _unfused_attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, bias: torch.Tensor, options: Options
) -> torch.Tensor:
    softcap, sinks = options.softcap, options.sinks
    scores = (q.float() @ k.float().mT) * options.scale
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    scores = scores + bias
    total = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:  # A sink takes a share of its head's attention and returns nothing.
        per_query = sinks.float().repeat_interleave(q.shape[1] * q.shape[2] // sinks.numel())
        total = torch.logaddexp(total, per_query.view(1, *q.shape[1:3], 1))
    return torch.matmul((scores - total).exp().to(v.dtype), v)
