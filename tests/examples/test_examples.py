"""Each example runs as a script, and what it prints is compared with plain torch."""

import functools
import re
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import optree
import pytest
import torch
import transformers
from harness import assert_close, torch_train, torch_value_and_grad

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(monkeypatch, capsys):
    """Gives an example's globals, and the numbers on each line of its output."""

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        found = runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("step")]
        return SimpleNamespace(**found), [list(map(float, re.findall(r"\d+\.\d+", line))) for line in lines]

    return run


def test_every_example_has_a_test():
    assert [path.name for path in EXAMPLES.glob("*.py") if f"test_{path.stem}" not in globals()] == []


def first_steps(example, loss, count):
    torch.manual_seed(0)
    params, batches = example.init(), [example.draw() for _ in range(count)]
    return *torch_train(loss, params, batches, lambda leaves: torch.optim.AdamW(leaves, example.RATE)), batches


def test_maml(run):
    example, printed = run("maml")

    def task_by_task(params, batch):
        (leaves, structure), errors = optree.tree_flatten(params), []
        for x, y, *query in zip(*batch["support"], *batch["query"]):
            grads = torch.autograd.grad(example.error(params, x, y), leaves, create_graph=True)
            adapted = structure.unflatten(p - example.INNER_RATE * g for p, g in zip(leaves, grads))
            errors.append(example.error(adapted, *query))
        return sum(errors) / len(errors)

    losses = first_steps(example, task_by_task, 11)[0]
    assert printed[:2] == [pytest.approx([loss.item()], abs=1e-4) for loss in losses[::10]]
    assert printed[-1][0] < printed[0][0] / 2


def test_per_sample_clipping(run):
    example, printed = run("per_sample_clipping")
    _, params, batches = first_steps(example, example.loss, 11)
    x = batches[0][0]
    assert printed[1] == pytest.approx([example.error(params, x, x.flip(1).tanh()).mean().item()], abs=1e-4)
    assert printed[-1][0] < printed[0][0] / 4

    params, batch = optree.tree_map(torch.Tensor.double, (params, batches[0]))
    clipped = []
    for sample in zip(*batch):
        leaves = optree.tree_leaves(torch_value_and_grad(example.error, params, *sample)[1])
        grad = torch.cat([leaf.flatten() for leaf in leaves])
        clipped.append(grad * min(1, example.LIMIT / (grad.norm() + 1e-6)))
    found = optree.tree_leaves(torch_value_and_grad(example.loss, params, batch)[1])
    assert_close(torch.cat([leaf.flatten() for leaf in found]), torch.stack(clipped).mean(0))


def test_contrastive(run):
    example, printed = run("contrastive")
    losses = first_steps(example, example.loss, 11)[0]
    assert printed[:2] == [pytest.approx([loss.item()], abs=1e-4) for loss in losses[::10]]
    assert printed[-1][0] < printed[0][0] / 4


def test_distillation(run):
    example, printed = run("distillation")
    torch.manual_seed(0)
    _, student = map(example.gpt.init, (example.TEACHER, example.STUDENT))
    batches, loss = [example.draw() for _ in range(11)], functools.partial(example.loss, teacher=example.teacher)
    losses = torch_train(loss, student, batches, lambda leaves: torch.optim.AdamW(leaves, example.RATE))[0]
    assert printed[:2] == [pytest.approx([loss.item()], abs=1e-3) for loss in losses[::10]]
    assert printed[-1][0] < printed[0][0] / 2 and example.share == 1 / 4


def test_sample_while_training(run):
    example, printed = run("sample_while_training")
    torch.manual_seed(0)
    params, batches = example.gpt.init(example.CONFIG), [example.draw() for _ in range(21)]
    losses, params = torch_train(example.loss, params, batches, lambda leaves: torch.optim.AdamW(leaves, example.RATE))
    tokens = torch.from_numpy(example.TOKENIZER.encode(example.PROMPT))
    for _ in range(example.NEW_TOKENS):
        tokens = torch.cat([tokens, example.gpt.apply(params, tokens[None], example.CONFIG)[:, -1].argmax(-1)])
    assert printed[1] == pytest.approx([losses[20].item()], abs=1e-3)
    assert example.PROMPT + example.log[1][2] == example.TOKENIZER.decode(tokens)
    assert example.PROMPT + example.log[-1][2] in example.LINE


def test_gan(run):
    example, printed = run("gan")
    torch.manual_seed(0)
    generator, critic = optree.tree_map(torch.Tensor.requires_grad_, example.init())
    players = [
        (example.critic_loss, critic, generator, torch.optim.SGD(critic.values(), 0.05, 0.5)),
        (example.generator_loss, generator, critic, torch.optim.Adam(generator.values(), 3e-3, (0.5, 0.999))),
    ]
    losses = []
    for batch in [example.draw() for _ in range(31)]:
        for fn, own, other, optimizer in players:
            optimizer.zero_grad()
            (loss := fn(own, batch, other)).backward()
            optimizer.step()
            losses.append(loss.item())
    assert printed[:2] == [pytest.approx(pair, abs=1e-4) for pair in (losses[:2], losses[-2:])]
    assert example.mean.tolist() == pytest.approx(example.MEAN.tolist(), abs=0.2)


@pytest.mark.timeout(900)  # the first run downloads the model
def test_finetune_distilgpt2(run):
    try:
        transformers.AutoConfig.from_pretrained("distilbert/distilgpt2")
    except OSError as error:
        pytest.skip(f"the Hugging Face hub is out of reach: {error}")
    _, printed = run("finetune_distilgpt2", "--steps", "2")
    ours, torchs = zip(*printed)
    assert len(ours) == 2 and ours == pytest.approx(torchs, abs=1e-4)
    assert max(ours) < 7  # untrained weights give about 11
