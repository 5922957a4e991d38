"""Sampling inside a training loop, from the live state: split by ZeRO and tensor parallelism, and never gathered.

    python examples/sample_while_training.py

A small GPT learns a line by heart. The engine takes the state's weights as they lie, so a new step's weights cost it
an assignment: no copy, and no new trace. The rollouts of reinforcement learning work the same way.
"""

import torch

import colofunc as cf
from colofunc.models import gpt

LINE, PROMPT = "to be or not to be, that is the question. ", "not to"
STEPS, EVERY, RATE, NEW_TOKENS = 61, 20, 1e-2, 18
TOKENIZER = cf.data.Tokenizer("characters", alphabet="".join(sorted(set(LINE))))
CONFIG = gpt.Config(vocabulary=TOKENIZER.vocabulary, length=24, layers=1, heads=4, width=32, bias=False)


def draw(rows=16):
    text = torch.from_numpy(TOKENIZER.encode(2 * LINE))
    tokens = text[torch.randint(len(LINE), (rows, 1)) + torch.arange(CONFIG.length + 1)]
    return {"tokens": tokens[:, :-1], "targets": tokens[:, 1:]}


@cf.zero(axis="dp", stage=3)
@cf.shard(params=gpt.layouts(CONFIG))
def loss(params, batch):
    return gpt.loss(params, batch, CONFIG)


def train():
    torch.manual_seed(0)  # so that every rank draws the same weights and batches
    params, batches = gpt.init(CONFIG), [draw() for _ in range(STEPS)]
    step = cf.train_step(loss, cf.optim.adamw(RATE), mesh=cf.Mesh("cpu", dp=2, tp=2))
    state, log = step.init(params, batches[0]), []
    engine = cf.inference.Engine(CONFIG, state.params, tokenizer=TOKENIZER)
    for number, batch in enumerate(batches):
        state, metrics = step(state, batch)
        if number % EVERY == 0:
            engine.params = state.params  # the step has reused the memory of the old ones
            likeliest = engine.submit(PROMPT, max_tokens=NEW_TOKENS, temperature=0)
            drawn = engine.submit(PROMPT, max_tokens=NEW_TOKENS, top_p=0.9, seed=number)
            while engine.busy:
                engine.step()
            log.append((number, metrics["loss"].item(), likeliest.text, drawn.text))
    return log


if __name__ == "__main__":
    log = cf.launch(train, 4)[0]
    for number, value, likeliest, drawn in log:
        print(f"step {number}: loss {value:.4f}, likeliest {PROMPT + likeliest!r}, drawn {PROMPT + drawn!r}")
