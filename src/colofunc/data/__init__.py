"""Data: token files, datasets made from other datasets, and a loader whose order does not depend on the mesh."""

from colofunc.data.datasets import blend, pack, split
from colofunc.data.indexed import IndexedDataset, write_indexed
from colofunc.data.loader import Loader
from colofunc.data.masking import bert_masking
from colofunc.data.order import ramp_up
from colofunc.data.preparation import prepare
from colofunc.data.tokenizer import Tokenizer

__all__ = [
    "IndexedDataset",
    "Loader",
    "Tokenizer",
    "bert_masking",
    "blend",
    "pack",
    "prepare",
    "ramp_up",
    "split",
    "write_indexed",
]
