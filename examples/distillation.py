"""Distillation: a small GPT learns from the logits of a larger, frozen one, which stays split over four ranks.

    python examples/distillation.py

The teacher's weights come after the batch. Such an argument keeps its layout, and has no gradient or optimizer state.
Here the teacher is first trained, to count in strides. Weights from `cf.place` or a checkpoint work the same way.
"""

import torch
import torch.nn.functional as F

import colofunc as cf
from colofunc.models import gpt

STEPS, RATE, TEMPERATURE = 41, 1e-2, 2.0
TEACHER = gpt.Config(vocabulary=16, length=8, layers=1, heads=4, width=64, bias=False)
STUDENT = gpt.Config(vocabulary=16, length=8, layers=1, heads=2, width=16, bias=False)


def draw(rows=32):
    start, stride = torch.randint(16, (rows, 1)), torch.randint(1, 3, (rows, 1))
    tokens = (start + stride * torch.arange(9)) % 16
    return {"tokens": tokens[:, :-1], "targets": tokens[:, 1:]}


@cf.zero(axis="dp", stage=3)
@cf.shard(params=gpt.layouts(STUDENT))
def loss(student, batch, teacher):
    ours, theirs = (
        F.log_softmax(gpt.apply(params, batch["tokens"], config) / TEMPERATURE, -1)
        for params, config in ((student, STUDENT), (teacher, TEACHER))
    )
    return TEMPERATURE**2 * (theirs.exp() * (theirs - ours)).sum(-1).mean()


def fit(loss, params, batches, *rest):
    step = cf.train_step(loss, cf.optim.adamw(RATE), mesh=cf.Mesh("cpu", dp=2, tp=2))
    state, losses = step.init(params, batches[0], *rest), []
    for batch in batches:
        state, metrics = step(state, batch, *rest)
        losses.append(metrics["loss"].item())
    return state.params, losses


def train():
    torch.manual_seed(0)  # so that every rank draws the same weights and batches
    teacher, student, batches = gpt.init(TEACHER), gpt.init(STUDENT), [draw() for _ in range(STEPS)]
    teacher, _ = fit(cf.zero(cf.shard(gpt.loss, params=gpt.layouts(TEACHER))), teacher, batches, TEACHER)
    _, losses = fit(loss, student, batches, teacher)
    return losses, cf.local(teacher["embed"]).numel() / teacher["embed"].numel(), cf.unshard(teacher)


if __name__ == "__main__":
    losses, share, teacher = cf.launch(train, 4)[0]
    print(f"A rank holds {share:.0%} of the teacher's embedding.")
    for number in range(0, STEPS, 10):
        print(f"step {number}: divergence {losses[number]:.6f}")
