"""Catches the torch functions that would trace differently on each device, before torch picks their kernels."""

from typing import Any

import torch
import torch.nn.functional as F

from colofunc.core import compat
from colofunc.graph.attention import scaled_dot_product_attention
from colofunc.graph.cond import cond
from colofunc.graph.recurrent import RECURRENT


def _dropout(input: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> torch.Tensor:
    if not training or not 0 < p < 1:
        return F.dropout(input, p, training, inplace)
    dropped = torch.native_dropout(input, p, True)[0]
    return input.copy_(dropped) if inplace else dropped


_CAPTURED: dict[Any, Any] = {
    F.scaled_dot_product_attention: scaled_dot_product_attention,
    F.dropout: _dropout,
    torch.dropout: lambda input, p, train: _dropout(input, p, train),
    **RECURRENT,
}


class Capture(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, fn: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if fn is F.multi_head_attention_forward and compat.redispatch_function:
            with self:
                return compat.redispatch_function(fn, types, args, kwargs or {})
        if fn is torch.ops.higher_order.cond:
            with self:
                return cond(*args)
        return _CAPTURED.get(fn, fn)(*args, **(kwargs or {}))
