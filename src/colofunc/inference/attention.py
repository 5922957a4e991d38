"""Attention to the paged cache, as two primitives that split by lane and by head.

A layer's cache is `[lanes, 2, blocks, block size, key heads, head width]`, with its keys before its values.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from colofunc_kernels.paged import paged_attention, write_paged
from torch import Tensor

from colofunc.graph import trace
from colofunc.graph.ir import Node, Primitive, Value
from colofunc.partition.rule import Part, Rule, rule_of

HEADS_DIM = 4


def _write(cache: Tensor, *operands: Tensor) -> Tensor:
    for lane in range(cache.shape[0]):
        write_paged(*cache[lane].unbind(), *[x[lane] for x in operands])
    return cache


def _attend(q: Tensor, cache: Tensor, *operands: Tensor) -> Tensor:
    found = [
        paged_attention(q[lane], *cache[lane].unbind(), *[x[lane] for x in operands]) for lane in range(cache.shape[0])
    ]
    return found[0][None] if len(found) == 1 else torch.stack(found)


WRITE = Primitive("write_paged", lambda cache, *operands: _write(cache.clone(), *operands), in_place=_write)
ATTEND = Primitive("paged_attention", _attend)


def _by_lane(value: Value, heads: Hashable = None, dim: int = 2) -> list[Any]:
    return ["lane", *(heads if own == dim else None for own in range(1, len(value.shape)))]


@rule_of("colofunc::write_paged")
def _write_rule(node: Node) -> Rule:
    cache, k, _, *others = node.inputs
    stored, new = _by_lane(cache, "head", HEADS_DIM), _by_lane(k, "head")
    return Rule([stored, new, new, *map(_by_lane, others)], [stored])


@rule_of("colofunc::paged_attention")
def _attend_rule(node: Node) -> Rule:
    q, cache, *others = node.inputs
    group = q.shape[2] // cache.shape[HEADS_DIM]
    queries = _by_lane(q, "head")
    return Rule([queries, _by_lane(cache, Part("head", group), HEADS_DIM), *map(_by_lane, others)], [queries])


def attend(cache: Tensor, pages: Sequence[Tensor], q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """In a trace: stores `k` and `v`, and attends to the cache. The three are `[lanes, heads, tokens, head width]`.

    `pages` are the arguments of `colofunc_kernels.paged` that say where the tokens lie, each with a first dim of lanes:
    the slots, tables, starts and lengths, and then the cos and the sin if positions are rotary.
    """
    slots, where, turns = pages[0], pages[1:4], pages[4:]
    tracer, (q, k, v) = trace.current(), (x.transpose(1, 2) for x in (q, k, v))
    stored = tracer.apply(WRITE, cache, k, v, slots, *turns, out=torch.empty_like(cache))
    tracer.assign(cache, tracer.value(stored))
    return tracer.apply(ATTEND, q, stored, *where, *turns, out=q.new_empty(q.shape)).transpose(1, 2)
