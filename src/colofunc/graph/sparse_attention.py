"""Block-sparse attention as one op. Its arguments and results are those of dense attention, and a `pattern`."""

import functools
from typing import Any

import torch
from colofunc_kernels import sparse
from colofunc_kernels.common import wide_dtype

from colofunc.graph import trace
from colofunc.graph.attention import ATTENTION
from colofunc.graph.ir import Primitive

Tensor = torch.Tensor

SPARSE_ATTENTION = Primitive("sparse_attention", sparse.sparse_attention_forward)
SPARSE_ATTENTION_BACKWARD = Primitive("sparse_attention_backward", sparse.sparse_attention_backward)
ANY_ATTENTION = ATTENTION, SPARSE_ATTENTION


def _record(op: Primitive, *args: Any, **options: Any) -> Any:
    q, k, v = args[-6:-3]
    if op is SPARSE_ATTENTION_BACKWARD:
        return trace.current().apply(op, *args, out=tuple(map(torch.empty_like, (q, k, v))), **options)
    lse = q.new_empty(q.shape[:3], dtype=wide_dtype(q))
    return trace.current().apply(op, *args, out=(q.new_empty(*q.shape[:3], v.shape[3]), lse), **options)


def attend(pattern: Any, *args: Any) -> Tensor:
    """Of what `sparse.prepared` gives, with autograd. In a trace it records the ops, and elsewhere it runs them."""
    recorded = trace.active() and args[0].numel() and args[2].numel()
    ops = SPARSE_ATTENTION, SPARSE_ATTENTION_BACKWARD
    forward, backward = (functools.partial(_record, op) if recorded else op.kernel for op in ops)
    return sparse.attend(forward, backward, pattern, *args)
