"""Counts the bytes that tensors really hold."""

import weakref

import optree
import torch

from colofunc.core import compat


class Peak(compat.TorchDispatchMode):
    """`bytes` is the most that the tensors made in the block, by this thread, held at once."""

    def __init__(self):
        super().__init__()
        self.live, self.bytes = weakref.WeakSet(), 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if real := [x for x in optree.tree_leaves(result) if type(x) is torch.Tensor and not x.is_meta]:
            self.live.update(x.untyped_storage() for x in real)
            self.bytes = max(self.bytes, sum(storage.nbytes() for storage in self.live))
        return result
