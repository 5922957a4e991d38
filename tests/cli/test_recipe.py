"""What the trainer computes."""

import json
import math
from xml.etree import ElementTree

import optree
import pytest
import tokenizers
import torch
import torch.nn.functional as F
import transformers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import colofunc as cf
from colofunc.api.function import opened
from colofunc.cli import main, recipe, train
from colofunc.cli.settings import Settings
from colofunc.data.order import shuffled
from colofunc.models import gpt

STEPS = 3


def default_run(data, out, *more):
    assert main(["train", "--data", str(data), "--out", str(out), "--steps", str(STEPS), *more]) == 0
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


@pytest.fixture(scope="module")
def expected(data):
    """nanoGPT's recipe as a plain torch loop, from the same first weights and rows."""
    text = data.read_text("utf-8").rstrip("\n") + "\n"
    alphabet = sorted(set(text))
    tokens, cut = torch.tensor([alphabet.index(character) for character in text]), len(text) - len(text) // 10
    config = gpt.Config(vocabulary=len(alphabet), length=64, layers=4, heads=4, width=128, bias=False, tanh_gelu=False)

    def batch(rows):
        return {"tokens": rows[:, :-1], "targets": rows[:, 1:]}

    windows = tokens[:cut].unfold(0, 65, 64)
    batches = [batch(windows[each]) for each in shuffled(range(12 * STEPS), len(windows), 0).reshape(STEPS, 12)]
    step = cf.train_step(gpt.loss, cf.optim.sgd(0.0), mesh=cf.Mesh("cpu"))
    params = cf.unshard(step.init(lambda: gpt.init(config), batches[0], config).params)
    leaves = [leaf.requires_grad_() for leaf in optree.tree_leaves(params)]
    groups = [{"params": [x for x in leaves if x.dim() == dims], "weight_decay": 0.1 * (dims - 1)} for dims in (1, 2)]
    optimizer, found = torch.optim.AdamW(groups, betas=(0.9, 0.99)), []
    for number, each in enumerate(batches, 1):
        for group in optimizer.param_groups:
            group["lr"] = rate = 1e-4 + 9e-4 * (1 + math.cos(math.pi * (number - 1) / STEPS)) / 2
        optimizer.zero_grad()
        (loss := gpt.loss(params, each, config)).backward()
        norm = torch.nn.utils.clip_grad_norm_(leaves, 1.0).item()
        optimizer.step()
        found.append({"step": number, "loss": loss.item(), "grad_norm": norm, "lr": rate, "tokens": 768 * number})
    found[-1]["val_loss"] = gpt.loss(params, batch(tokens[cut:].unfold(0, 65, 64)), config).item()
    return [pytest.approx(record, abs=1e-4) for record in found]


def test_one_process_follows_the_recipe_and_shows_it(data, expected, tmp_path, capsys):
    out = tmp_path / "new" / "run"
    found = default_run(data, out, "--sample", "60")
    assert found == expected
    printed, bar = capsys.readouterr()
    assert "loss=" in bar and "tokens/s=" in bar
    assert "\x1b" not in printed and r"\x1b" in printed.partition("A sample:")[2]

    events = EventAccumulator(str(out / "tensorboard")).Reload()
    assert [(x.step, x.value) for x in events.Scalars("loss")] == [(x["step"], x["loss"]) for x in found]
    line, _ = ElementTree.parse(out / "loss.svg").iterfind("{*}polyline")
    heights = torch.tensor([float(point.split(",")[1]) for point in line.get("points").split()])
    assert torch.corrcoef(torch.stack([heights, torch.tensor([x["loss"] for x in found])]))[0, 1] < -0.999

    saved = cf.checkpoint.load(out / "checkpoints" / "step-3")
    tokenizer, config = cf.data.Tokenizer(**saved["run"]["tokenizer"]), gpt.Config(**saved["run"]["config"])
    assert saved["run"]["model"] == "gpt" and saved["state"].step == 3 and tokenizer.vocabulary == config.vocabulary
    assert {path.name for path in out.iterdir()} == {
        "checkpoints",
        "loss.svg",
        "metrics.jsonl",
        "run.json",
        "tensorboard",
    }


def test_eight_ranks_have_the_same_losses(data, expected, tmp_path):
    assert default_run(data, tmp_path, "--mesh", "pp=2,dp=2,tp=2", "--sample", "0") == expected


def test_flags_that_say_how_change_no_number(trainer, tmp_path):
    model = "--steps 2 --model llama --model-config experts=2 --batch 8 "
    how = "--mesh ep=2 --accumulate 2 --remat everything --zero 3 --offload disk --offload-folder " + str(tmp_path)
    expected = trainer.at(tmp_path / "plain")(model)
    assert trainer(model + how) == [pytest.approx(record, abs=1e-5) for record in expected]


def test_each_transform_gets_its_flags():
    settings = Settings(
        **{"zero": 2, "zero_keep": "step", "microbatches": 4, "schedule": "interleaved", "chunks": 2, "accumulate": 5},
        **{"attention": "ulysses", "remat_budget": "1KiB", "precision": "fp16", "unfreeze": ["b"], "compress": "bf16"},
    )
    loss = recipe.transformed(lambda params, batch: None, {}, settings, cf.Mesh(dp=2, pp=2, cp=2))
    shown = " ".join(map(repr, opened("test", loss)[1]))
    for part in (
        *("batch=P('dp', 'cp'), attention='ulysses'", "stage=2, keep='step'", "4, schedule='interleaved', chunks=2"),
        *(
            "Accumulate(microbatches=5",
            "budget=1024",
            "compute=torch.float16, loss_scale=LossScale(initial=65536",
            "params=('*',), keep=('b',)",
        ),
        "dtype=torch.bfloat16",
    ):
        assert part in shown


@pytest.mark.parametrize(
    ("name", "rates"),
    [("constant", [1, 1, 1]), ("linear", [1, 0.5, 0]), ("wsd", [1, 1, 0]), ("inverse-sqrt", [1, 6**-0.5, 11**-0.5])],
)
def test_schedules(name, rates):
    rate = recipe.learning_rate(Settings(lr=1.0, min_lr=0.0, warmup=1, decay_steps=11, lr_schedule=name))
    assert [float(rate(step)) for step in (0, 1, 6, 11)] == pytest.approx([0.5, *rates])


def test_every_optimizer_is_its_own_and_descends():
    params, found = {"embed": torch.ones(2, 2), "up": torch.ones(2, 2), "gain": torch.ones(2)}, {}
    for name in ("adamw", "adam", "sgd", "lamb", "lars", "muon"):
        optimizer = recipe.optimizer(Settings(optimizer=name, lr=0.1, min_lr=0.0, warmup=0, decay_steps=9))
        found[name] = optimizer.update(params, optimizer.init(params), params)[0]
        assert all((x < 0).all() for x in found[name].values())
    assert len({updates["up"].sum().item() for updates in found.values()}) == len(found)
    assert torch.equal(found["muon"]["embed"], found["adamw"]["embed"])


def test_bert_on_a_blend_with_a_growing_batch_and_frozen_layers(trainer, tmp_path):
    (tmp_path / "b.jsonl").write_text('{"text": "zażółć gęślą jaźń"}\n' * 9, "utf-8")
    more = f"--data {tmp_path}/b.jsonl --weights 3 1 --ramp-up 1 --batch 2 --freeze *_norm/* --precision fp16"
    records = trainer(f"--model bert --steps 2 {more}")
    assert [record["tokens"] for record in records] == [8, 24] and records[0]["loss_scale"] == 2**16
    saved = cf.checkpoint.load(trainer.out / "checkpoints" / "step-2")
    alphabet, params = saved["run"]["tokenizer"]["alphabet"], saved["state"].params
    assert "ż" in alphabet and "\x1b" in alphabet and len(params["embed"]) == len(alphabet) + 1
    assert (params["embed_norm"]["weight"] == 1).all() and (params["head"]["norm"]["weight"] != 1).any()


def test_a_hugging_face_model_trains_from_its_weights_resumes_and_exports(data, tmp_path, capsys):
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train([str(data)], 300, show_progress=False, special_tokens=["<|endoftext|>"])
    sizes = {"vocab_size": 300, "n_positions": 16, "n_embd": 8, "n_layer": 1, "n_head": 2, "initializer_range": 0.5}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).eval()
    model.save_pretrained(folder := tmp_path / "model")
    tokenizer.save(str(folder / "tokenizer.json"))
    tokens = torch.tensor([*tokenizer.encode(data.read_text("utf-8").rstrip("\n")).ids, 0])

    def loss_of(model, rows):
        return F.cross_entropy(model(rows[:, :-1]).logits.flatten(0, 1), rows[:, 1:].flatten()).item()

    words = ["train", "--out", str(tmp_path / "run")]
    first = f"--model {folder} --data {data} --length 8 --dropout 0 --lr 0.01 --steps 2 --time-limit 0"
    assert main(words + first.split()) == 0
    (folder / "model.safetensors").unlink()
    assert main([*words, "--sample", "9", "--remat", "everything"]) == 0
    assert main(["checkpoint", "export", str(tmp_path / "run/checkpoints/step-2"), str(tmp_path / "tuned")]) == 0
    assert "A sample:" in capsys.readouterr().out

    records = [json.loads(line) for line in (tmp_path / "run" / "metrics.jsonl").read_text().splitlines()]
    windows, held_out = (part.unfold(0, 9, 8) for part in tokens.tensor_split([len(tokens) - len(tokens) // 10]))
    assert records[0]["loss"] == pytest.approx(loss_of(model, windows[shuffled(range(12), len(windows), 0)]), abs=1e-5)
    tuned = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")
    assert records[1]["val_loss"] == pytest.approx(loss_of(tuned, held_out), abs=1e-5) != loss_of(model, held_out)


def test_validation_weighs_every_target_alike():
    def mean_target(params, batch, training):
        return batch["targets"][batch["targets"] != -100].double().mean()

    batches = [{"targets": torch.tensor(row)} for row in ([1, 2, 3], [10, -100, -100], [-100] * 3)]
    assert train.validate(mean_target, None, batches) == 4
