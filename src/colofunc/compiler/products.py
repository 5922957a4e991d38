"""Gives each matmul the fastest of torch's forms for the device."""

import torch
from colofunc_kernels import products

from colofunc.compiler.task import Task

_MOST_RENEWED = 1 << 25  # bytes of an accumulator. A larger one is worth more updated in place.


def choose_products(tasks: list[Task], device: torch.device) -> None:
    for task in tasks:
        instruction = task.instruction
        if instruction.call is torch.mm or instruction.call is torch.addmm:
            *start, left, right = instruction.args
            fast = products.faster(left.shape[0], left.shape[1], right.shape[1], left.dtype, device)
            if fast and all(x.bytes <= _MOST_RENEWED for x in start):
                instruction.call, instruction.args = fast, (left, right, *start)
                task.in_place = None
