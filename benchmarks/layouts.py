"""How long the tensor-parallel layout of Hugging Face's Llama 70B takes to find: `python -m benchmarks.layouts`."""

import time

import torch
import transformers

import colofunc as cf
from colofunc.planner.tensor import Rates, tensor_layout, trace_loss


def main() -> None:
    config = transformers.LlamaConfig(
        vocab_size=128256,
        hidden_size=8192,
        intermediate_size=28672,
        num_hidden_layers=80,
        num_attention_heads=64,
        num_key_value_heads=8,
    )
    with torch.device("meta"):
        params, apply = cf.from_module(transformers.LlamaForCausalLM(config))
    loss = cf.precision(lambda params, x: apply(params, input_ids=x, labels=x).loss, compute=torch.bfloat16)

    start = time.process_time()
    traced = trace_loss(loss, params, torch.zeros(1, 8192, dtype=torch.int64))
    print(f"traced {len(traced.graph.nodes)} nodes in {time.process_time() - start:.1f} s of CPU")
    for size in (2, 8, 16):
        start = time.process_time()
        found = tensor_layout(traced, "tp", size, Rates.of(cf.planner.cluster("h100", hosts=2), size, torch.bfloat16))
        print(f"tp={size}: solved in {time.process_time() - start:.1f} s of CPU\n  {found.specs}")


if __name__ == "__main__":
    main()
