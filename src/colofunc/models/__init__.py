"""Models as modules of pure functions, short enough to copy and edit.

Each has a frozen `Config`, `init(config)`, `apply(params, inputs, config)`, `loss(params, batch, config)` and
`layouts(config)` for `shard(params=)`.
"""

from colofunc.models import bert, gpt, llama, vit
from colofunc.models.huggingface import from_huggingface
from colofunc.models.reverse import to_huggingface

__all__ = ["bert", "from_huggingface", "gpt", "llama", "to_huggingface", "vit"]
