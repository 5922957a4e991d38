"""Fine-tunes Hugging Face's distilgpt2, unmodified, on dp=2,tp=2, and then with a plain torch loop to compare.

    python examples/finetune_distilgpt2.py [--steps N]

It needs `colofunc[huggingface]`, and downloads 350 MB the first time.
"""

import argparse
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import colofunc as cf
from colofunc import P

NAME, ROWS, LENGTH, RATE = "distilbert/distilgpt2", 4, 32, 5e-5

# GPT-2 stores weights as [inputs, outputs], and its c_attn is the query, key and value side by side.
MEGATRON = {
    "*.wte.weight": P("tp"),
    "*.c_attn.weight": P(None, cf.parts(3, "tp")),
    "*.c_attn.bias": P(cf.parts(3, "tp")),
    "*.c_fc.weight": P(None, "tp"),
    "*.c_fc.bias": P("tp"),
    "*.c_proj.weight": P("tp"),
}


def load():
    # Dropout stays off, since torch's masks are not colofunc's and the two runs are to be compared.
    return AutoModelForCausalLM.from_pretrained(NAME).eval()


def train_on_mesh(batches):
    params, apply = cf.from_module(load())

    @cf.zero(axis="dp", stage=1)
    @cf.shard(params=MEGATRON)
    def loss(params, tokens):
        return apply(params, tokens, labels=tokens).loss

    step = cf.train_step(loss, cf.optim.adamw(RATE), mesh=cf.Mesh("cpu", dp=2, tp=2))
    state, losses = step.init(params, batches[0]), []
    for tokens in batches:
        state, metrics = step(state, tokens)
        losses.append(metrics["loss"].item())
    return losses


def train_with_torch(batches):
    model, losses = load(), []
    optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=True)
    for tokens in batches:
        optimizer.zero_grad()
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=10)
    steps = parser.parse_args().steps

    text = " ".join(" ".join(topics.values()).split())
    tokens = AutoTokenizer.from_pretrained(NAME)(text, return_tensors="pt", verbose=False).input_ids[0]
    starts = torch.randint(len(tokens) - LENGTH, (steps, ROWS, 1), generator=torch.Generator().manual_seed(0))
    batches = tokens[starts + torch.arange(LENGTH)]

    for number, (ours, torchs) in enumerate(zip(cf.launch(train_on_mesh, 4, batches)[0], train_with_torch(batches))):
        print(f"step {number}: loss {ours:.6f} on dp=2,tp=2, {torchs:.6f} with plain torch")
