"""Per-sample clipping under ZeRO-3: no sample adds a gradient longer than `LIMIT`, however wild its label.

    python examples/per_sample_clipping.py

`vmap(grad(...))` inside the loss gives each sample's norm. The mean of the losses, each scaled by its clipping factor,
then has the mean of the clipped gradients as its gradient. DP-SGD is this, with noise added to that gradient.
"""

import torch

import colofunc as cf

STEPS, RATE, LIMIT = 101, 1e-2, 1.0


def init():
    return cf.nn.init_mlp(4, 32, bias=True, std=0.2)


def draw(rows=32):
    x = torch.randn(rows, 4)
    return x, x.flip(1).tanh() + 100 * torch.randn(rows, 4) * (torch.rand(rows, 1) < 0.1)


def error(params, x, y):
    return (cf.nn.mlp(params, x) - y).square().sum(-1)


def clipping_factor(params, x, y):
    return (LIMIT / (cf.optim.global_norm(torch.func.grad(error)(params, x, y)) + 1e-6)).clamp(max=1)


@cf.zero(axis="dp", stage=3)
def loss(params, batch):
    factors = torch.func.vmap(clipping_factor, in_dims=(None, 0, 0))(params, *batch)
    return (factors.detach() * error(params, *batch)).mean()


def train():
    torch.manual_seed(0)  # so that every rank draws the same weights and batches
    params, batches = init(), [draw() for _ in range(STEPS)]
    step = cf.train_step(loss, cf.optim.adamw(RATE), mesh=cf.Mesh("cpu", dp=2))
    evaluate = cf.jit(lambda params, x: error(params, x, x.flip(1).tanh()).mean())  # on labels with no outliers
    state, losses, clean = step.init(params, batches[0]), [], batches[0][0]
    for batch in batches:
        state, _ = step(state, batch)
        losses.append(evaluate(state.params, clean).item())
    return losses


if __name__ == "__main__":
    losses = cf.launch(train, 2)[0]
    for number in range(0, STEPS, 10):
        print(f"step {number}: loss {losses[number]:.6f}")
