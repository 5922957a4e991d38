"""For each page that needs it: what its examples take for granted, and what they must come to.

A page that is not here stands alone, and its blocks run in turn. A walk's further arguments are pytest's fixtures.
"""

import functools
import itertools
import math
import os
import signal
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from harness import (
    assert_close,
    gpt_batch,
    mlp_batch,
    mlp_loss,
    mlp_params,
    normal,
    starts,
    step_programs,
    torch_train,
    torch_value_and_grad,
    train,
)
from inference.decoding import is_empty
from interpreted import interpreted
from peak import Peak
from simulator import simulate

import colofunc as cf
from colofunc import P, cli
from colofunc.models import gpt, llama

WALKS, shared = {}, {}
IMPORTED = {"cf": cf, "P": P, "torch": torch, "F": F}
TINY = gpt.Config(vocabulary=11, length=5, layers=1, heads=1, width=4)
tiny_loss = functools.partial(gpt.loss, config=TINY)


def walks(name):
    return lambda walk: WALKS.setdefault(name, walk)


def simulated_launch(fn, nprocs, *args):
    return simulate({"ranks": nprocs}, lambda _: fn(*args), alike=True)


def on(sizes, work):
    """Rank 0's result."""
    return simulate(sizes, work, alike=True)[0]


def block(layer, x):
    return x + F.gelu(x @ layer["up"]) @ layer["down"]


def assert_trains_as_torch(sizes, loss, params, batches):
    found = on(sizes, lambda mesh: train(cf.train_step(loss, cf.optim.adamw(1e-2), mesh=mesh), params, batches))
    assert_close(found, torch_train(loss, params, batches))


@walks("README.md")
def readme(page):
    embed, *weights = torch.randn(9, 11, 11, dtype=torch.float64) / 3
    params = {"embed": embed, "layers": [{"up": up, "down": down} for up, down in zip(weights[::2], weights[1::2])]}
    batches = [gpt_batch(seed, rows=16) for seed in range(2)]

    def work(mesh):
        names = page.run(block=block, make_params=lambda: params, example_batch=batches[0], batches=batches)
        return cf.unshard(names["state"].params), names["loss"].__wrapped__

    found, plain = on({"pp": 2, "dp": 2, "tp": 2}, work)
    assert_close(found, torch_train(plain, params, batches, lambda leaves: torch.optim.AdamW(leaves, 3e-4))[1])


@walks("tutorial.md")
def tutorial(page, monkeypatch):
    monkeypatch.setattr(cf, "launch", simulated_launch)
    assert page.run()["grads"]["embed"].any()


@walks("running.md")
def running(page):
    def work(mesh):
        given = {"loss": cf.shard(mlp_loss, batch=P("dp")), "params": mlp_params(), "batch": mlp_batch()}
        return page.run(**IMPORTED, **given, mesh=mesh)["metrics"]

    value, grads = torch_value_and_grad(mlp_loss, mlp_params(), mlp_batch())
    assert_close(on({"dp": 2}, work), {"loss": value, "norm": torch.nn.utils.get_total_norm(grads.values())})


@walks("layouts.md")
def layouts(page):
    assert "Shard(" in repr(page.run(**IMPORTED)["loss"])


@walks("memory.md")
def memory(page):
    os.mkdir("scratch")
    assert_trains_as_torch({"dp": 2}, page.run(**IMPORTED, loss=mlp_loss)["loss"], mlp_params(), [mlp_batch()])


@walks("eager.md")
def eager(page):
    params, x = [{"up": normal(3, 5, seed=seed), "down": normal(5, 3)} for seed in range(2)], normal(4, 3)
    expected = torch.func.grad(lambda params: block(params[1], block(params[0], x)).square().mean())(params)
    assert_close(page.run(**IMPORTED, block=block, params=params, x=x)["grads"], expected)


@walks("collectives.md")
def collectives(page):
    mlp, (x, up, down) = page.run(**IMPORTED)["mlp"], (normal(2, 3), normal(3, 4), normal(4, 3))
    assert_close(on({"tp": 2}, lambda mesh: cf.unshard(cf.jit(mlp, mesh=mesh)(x, up, down))), F.gelu(x @ up) @ down)


@walks("precision.md")
def precision(page):
    model = torch.nn.Sequential()
    model.lm_head = torch.nn.Linear(2, 2)
    names = page.run("def loss", "route =", **IMPORTED, model=model, route=torch.sin)
    assert names["apply"](names["params"], torch.ones(2)).dtype == torch.bfloat16
    assert names["route"](torch.ones(2, dtype=torch.float16)).dtype == torch.float32

    def work(mesh):
        return train(page.run("onebit", **IMPORTED, loss=mlp_loss, mesh=mesh)["step"], mlp_params(), [mlp_batch()] * 2)

    first, second = on({"dp": 2}, work)[0]
    assert second < first


@walks("optimizers.md")
def optimizers(page):
    params = gpt.init(TINY)

    def work(mesh):
        names, steps = {**IMPORTED, "mesh": mesh, "loss": cf.zero(tiny_loss)}, []
        for each in page.blocks("python"):
            each.run(names)
            steps.append(names.pop("step", None) or cf.train_step(names["loss"], names["optimizer"], mesh=mesh))
        return [train(step, params, [gpt_batch()] * 3)[0] for step in (*steps[:2], steps[-1])]

    assert all(losses[-1] < losses[0] for losses in on({"dp": 2}, work))


@walks("modules.md")
def modules(page):
    from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config, tokens = LlamaConfig(vocab_size=11, **sizes), gpt_batch(rows=2)["tokens"]
    given = {"config": config, "LlamaForCausalLM": LlamaForCausalLM, "batch": {"input_ids": tokens, "labels": tokens}}
    model = LlamaForCausalLM(config)

    def work(mesh):
        names = page.run("a Hugging Face Llama", **given, model=model)
        return cf.unshard(names["state"].params)

    assert_close(on({"dp": 2, "tp": 2}, work), dict(model.state_dict()))

    params, apply = cf.from_module(model)
    step = cf.train_step(lambda params, batch: apply(params, **batch).loss, cf.optim.sgd(0.1))
    built = page.run('torch.device("meta")', **IMPORTED, **given, step=step)["state"].params
    assert built.keys() == params.keys() and cf.unshard(built["lm_head.weight"]).std() > 0

    params, _ = cf.from_module(GPT2LMHeadModel(GPT2Config(vocab_size=11, n_positions=5, n_embd=4, n_layer=1, n_head=2)))
    specs = page.run("c_attn", **IMPORTED)["specs"]
    shape = on({"tp": 2}, lambda mesh: cf.local(cf.place(params, specs, mesh=mesh))["transformer.h.0.attn.c_attn.bias"])
    assert shape.shape == (6,)


def tiny_distilgpt2():
    """A folder of that name in the working folder comes before the hub."""
    import transformers

    config = transformers.GPT2Config(vocab_size=11, n_positions=5, n_embd=4, n_layer=1, n_head=2)
    (model := transformers.GPT2LMHeadModel(config).eval()).save_pretrained("distilbert/distilgpt2")
    return transformers, model


@walks("models.md")
def models(page):
    page.run("cf.launch", print=(printed := []).extend)
    assert printed == pytest.approx([math.log(256)] * 4, rel=0.02)

    (transformers, model), tokens = tiny_distilgpt2(), gpt_batch()["tokens"]
    logits = page.run("from_huggingface", **IMPORTED, transformers=transformers, tokens=tokens)["logits"]
    torch.testing.assert_close(logits, model(tokens).logits)

    names = page.run("expert_axis", **IMPORTED, llama=llama)
    sizes = {"vocabulary": 16, "layers": 2, "heads": 2, "kv_heads": 2, "width": 8, "hidden": 8}
    config, step = llama.Config(**vars(names["config"]) | sizes), cf.train_step(names["loss"], cf.optim.sgd(0.1))
    (program,) = step_programs(names["mesh"].shape, step, llama.init(config), gpt_batch(rows=32), config, ranks=[0])
    assert starts(program, "all_to_all")


@walks("data.md")
def data(page):
    Path("text.txt").write_text("\n\n".join(["to be, or not to be " * 20] * 100))
    cf.data.prepare(["text.txt"], "data/corpus", documents="paragraph")

    def loss(params, batch):
        return F.cross_entropy(params[batch["tokens"] % 4].flatten(0, 1), batch["targets"].clamp(max=3).flatten())

    def work(mesh):
        params = normal(4, 4)
        step = cf.train_step(cf.shard(loss, batch=P("dp")), cf.optim.sgd(0.1), mesh=mesh)
        state = step.init(params, dict.fromkeys(["tokens", "targets"], torch.zeros(32, 1024, dtype=torch.int64)))
        names = page.run("IndexedDataset", **IMPORTED, mesh=mesh, step=step, state=state)
        rows = cf.data.pack(names["held_out"], 5)
        whole = next(cf.data.Loader(rows, len(rows)))
        assert_close(page.run("evaluate =", **names, loss=loss, params=params, rows=rows)["mean"], loss(params, whole))
        tokenizer = type("Tokenizer", (), {"mask": 256, "vocabulary": 257, "special": {"[MASK]": 256}})
        masked = next(page.run("bert_masking", **names, tokenizer=tokenizer)["loader"])
        return float((masked["targets"] != -100).float().mean())

    assert on({"dp": 2}, work) == pytest.approx(0.15, abs=0.01)
    assert cf.checkpoint.load("run/last")["state"].step == 2


@walks("checkpoints.md")
def checkpoints(page):
    step, batches = cf.train_step(mlp_loss, cf.optim.sgd(0.01)), [mlp_batch()] * 1001
    given = {**IMPORTED, "step": step, "make_params": mlp_params, "batch": batches[0], "batches": batches}
    first = page.run("latest(", **given, steps=1001)["state"]
    resumed = page.run("latest(", **given | {"batches": {1000: batches[0]}}, steps=1001)["state"]
    assert_close(cf.unshard(resumed), cf.unshard(first))

    cf.checkpoint.save("plain", whole := {"x": normal(3, 4)})
    assert_close(page.run("def read")["read"](Path("plain"), "x"), whole["x"])

    transformers, model = tiny_distilgpt2()
    step = cf.train_step(lambda params, batch: sum(x.sum() for x in params.values()), cf.optim.sgd(0.1))
    classes = {name: getattr(transformers, name) for name in ("AutoModelForCausalLM", "AutoConfig")}
    page.run("export(", **IMPORTED, **classes, step=step, batch={})
    assert_close(transformers.AutoModelForCausalLM.from_pretrained("tuned").state_dict(), model.state_dict())


@walks("faults.md")
def faults(page):
    def batches():
        for count in itertools.count():
            if count == 2:
                signal.raise_signal(signal.SIGTERM)
            yield mlp_batch()

    step = cf.train_step(mlp_loss, cf.optim.sgd(0.01))
    page.run(**IMPORTED, step=step, state=step.init(mlp_params(), mlp_batch()), batches=batches())
    assert cf.checkpoint.load("run/last").step == 3


@walks("benchmarks.md")
def benchmarks(page):
    workload = page.run()["workload"]()
    loss, batch = workload.transform(workload.loss), workload.batches[0]
    found = on({"dp": 2, "tp": 2}, lambda mesh: cf.jit(loss, mesh=mesh)(workload.params, batch))
    torch.testing.assert_close(found, workload.loss(workload.params, batch))


@walks("writing-a-transform.md")
def writing_a_transform(page):
    loss, params, batch = page.run()["loss"], {"weight": normal(10, 12), "bias": normal(12)}, normal(4, 10)
    assert_close(loss(params, batch), loss.__wrapped__(params, batch) + 0.01 * params["weight"].abs().sum())

    def work(mesh):
        step = cf.train_step(loss, cf.optim.adamw(1e-2), mesh=mesh)
        return train(step, params, [batch] * 2), cf.local(step.init(params, batch).params)

    trained, pieces = on({"dp": 2, "tp": 2}, work)
    assert_close(trained, torch_train(loss, params, [batch] * 2))
    assert (pieces["weight"].shape, pieces["bias"].shape) == ((5, 6), (12,))


@walks("writing-a-schedule.md")
def writing_a_schedule(page):
    assert_trains_as_torch({"pp": 2}, page.run(loss=mlp_loss)["loss"], mlp_params(), [mlp_batch(rows=8)])


@walks("writing-a-rule.md")
def writing_a_rule(page, recwarn):
    names, params, batch = page.run(), {"up": normal(3, 4), "down": normal(4, 3)}, normal(6, 3)
    shared.update(names)  # a custom op cannot be pickled

    def work(mesh):
        from manual.walks import shared

        in_order = cf.shard(lambda _, x: shared["sorted_along"](x, -1), batch=P("dp", "tp"))
        found = cf.value_and_grad(shared["loss"], mesh=mesh)(params, batch), cf.jit(in_order, mesh=mesh)({}, batch)
        return cf.unshard(found)

    plain = torch_value_and_grad(lambda p, x: ((x @ p["up"]).relu() @ p["down"]).square().mean(), params, batch)
    assert_close(on({"dp": 2, "tp": 2}, work), (plain, batch.sort().values))
    assert not [warning for warning in recwarn if "rule" in str(warning.message)]


@walks("kernels.md")
def kernels(page):
    with Peak() as peak:
        names = page.run("never whole")
    assert float(names["value"]) == pytest.approx(math.log(8192), rel=1e-3)
    assert peak.bytes < 2048 * 8192 * 4 / 3


@walks("kernel-library.md")
def kernel_library(page, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with interpreted() as launched:
        losses = page.run()["losses"]
    assert losses[-1] < losses[0] and "_adam" in launched


@walks("attention.md")
def attention(page):
    names = page.run()
    assert names["y"].shape == names["x"].shape


@walks("explain.md")
def explain(page, monkeypatch, capsys):
    monkeypatch.setattr(llama, "Config", functools.partial(llama.Config, layers=2))
    page.run()
    assert "Peak memory" in capsys.readouterr().out and Path("plan.html").exists()


@walks("planner.md")
def planner(page):
    names = page.run("cf.auto", "predict(", print=(printed := []).append)
    assert names["metrics"]["loss"].isfinite() and "mesh = cf.Mesh(pp=1, dp=1, tp=1)" in str(printed[0])
    assert len(printed[1].plan.cuts) == 3
    assert page.run("dp=1024", **IMPORTED, loss=mlp_loss)["mesh"].size == 1024


@walks("layout-search.md")
def layout_search(page, capsys):
    page.run()
    assert capsys.readouterr().out == page.blocks("text")[0].text


@walks("profiling.md")
def profiling(page, monkeypatch):
    monkeypatch.setattr(cf, "launch", simulated_launch)
    page.run(print=(printed := []).append)
    assert str(printed[0]).startswith("5 steps on 2 ranks") and Path("trace.json").exists()


@walks("inference.md")
def inference(page, capsys):
    assert is_empty(page.run()["engine"]) and capsys.readouterr().out


@walks("serving.md")
def serving(page, tmp_path, monkeypatch, capsys):
    """The page's client is turned to this test's own server, which has a free port."""
    import openai
    import served

    with served.running(served.save(tmp_path)) as server:
        client, default = server.client.openai, cli._parse(["serve", "--model", "any"])
        clients = {f"http://{default.host}:{default.port}/v1": client}
        monkeypatch.setattr(openai, "OpenAI", lambda base_url, api_key: clients[base_url])
        page.run()
    assert capsys.readouterr().out == served.greedy("To be", 8)
