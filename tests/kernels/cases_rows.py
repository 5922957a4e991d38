"""Calls at real sizes, whose launches `test_compile.py` compiles. It reads `CASES` from every `cases_*.py` here.

A case takes `make(*shape, dtype=torch.bfloat16)`, which gives a meta tensor, and calls kernels on such tensors.
"""

CASES = []
