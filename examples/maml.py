"""MAML under ZeRO-3: weights from which one gradient step on a few points fits a new sine wave.

    python examples/maml.py

The inner step is `torch.func.grad` inside the loss, so training takes its second derivative. Tasks are the rows of
the batch, which `zero` splits among the ranks.
"""

import math

import optree
import torch

import colofunc as cf

STEPS, RATE, INNER_RATE = 101, 1e-2, 0.05


def init():
    return cf.nn.init_mlp(1, 32, bias=True, std=0.5, out_std=0.1)


def draw(tasks=16, points=10):
    amplitude, phase = 1 + torch.rand(tasks, 1, 1), math.pi / 2 * torch.rand(tasks, 1, 1)
    support, query = 6 * torch.rand(2, tasks, points, 1) - 3
    return {name: (x, amplitude * torch.sin(x + phase)) for name, x in (("support", support), ("query", query))}


def error(params, x, y):
    return (cf.nn.mlp(params, x, activation=torch.tanh) - y).square().mean()


@cf.zero(axis="dp", stage=3)
def loss(params, batch):
    def after_one_step(task):
        grads = torch.func.grad(error)(params, *task["support"])
        return error(optree.tree_map(lambda p, g: p - INNER_RATE * g, params, grads), *task["query"])

    return torch.func.vmap(after_one_step)(batch).mean()


def train():
    torch.manual_seed(0)  # so that every rank draws the same weights and batches
    params, batches = init(), [draw() for _ in range(STEPS)]
    step = cf.train_step(loss, cf.optim.adamw(RATE), mesh=cf.Mesh("cpu", dp=2))
    state, losses = step.init(params, batches[0]), []
    for batch in batches:
        state, metrics = step(state, batch)
        losses.append(metrics["loss"].item())
    return losses


if __name__ == "__main__":
    losses = cf.launch(train, 2)[0]
    for number in range(0, STEPS, 10):
        print(f"step {number}: loss {losses[number]:.6f}")
