"""Prints the CPU time to build rank 0's programs for a Llama with each given number of layers, on 512 ranks."""

import pathlib
import sys
import time

import torch
import transformers as hf

import colofunc as cf

sys.path.insert(0, str(pathlib.Path(__file__).parents[1]))
from harness import step_programs
from zoo.architectures import ARCHITECTURES


def seconds(layers):
    with torch.device("meta"):
        module = hf.LlamaForCausalLM(hf.LlamaConfig(num_hidden_layers=layers))
        batch = dict.fromkeys(("input_ids", "attention_mask", "labels"), torch.zeros(512, 2048, dtype=torch.int64))
    start = time.process_time()
    params, apply = cf.from_module(module)
    loss = cf.zero(cf.shard(lambda params, batch: apply(params, **batch).loss, params=ARCHITECTURES["llama"].layout))
    step_programs({"dp": 128, "tp": 4}, cf.train_step(loss, cf.optim.adamw(1e-3)), params, batch, ranks=[0])
    return time.process_time() - start


if __name__ == "__main__":
    for layers in sys.argv[1:]:
        print(f"{layers} layers: {seconds(int(layers)):.1f} s")
