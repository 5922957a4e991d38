"""CLIP's contrastive loss under ZeRO-3: two encoders learn to match two views of the same sample.

    python examples/contrastive.py

Every sample is a negative for every other, also across ranks. The loss is written for the whole batch, and colofunc
adds the gather of the embeddings and the reduction of their gradients.
"""

import torch
import torch.nn.functional as F

import colofunc as cf

STEPS, RATE = 101, 1e-2


def init():
    return {"encoders": [cf.nn.init_mlp(8, 32, bias=True, std=0.2) for _ in range(2)], "log_scale": torch.tensor(1.0)}


def draw(rows=32):
    x = torch.randn(rows, 8)
    return x, x.roll(1, 1).tanh() + 0.1 * torch.randn(rows, 8)


@cf.zero(axis="dp", stage=3)
def loss(params, batch):
    left, right = (F.normalize(cf.nn.mlp(encoder, x)) for encoder, x in zip(params["encoders"], batch))
    logits, pairs = params["log_scale"].exp() * left @ right.T, torch.arange(len(left), device=left.device)
    return (F.cross_entropy(logits, pairs) + F.cross_entropy(logits.T, pairs)) / 2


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
