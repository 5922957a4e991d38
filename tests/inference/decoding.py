"""Tiny decoders in fp64 whose every weight matters, and generation with no cache."""

import functools

import optree
import torch

import colofunc as cf
from colofunc.models import gpt, llama

GPT = gpt.Config(vocabulary=31, length=48, layers=3, heads=4, width=8)
LLAMA = llama.Config(vocabulary=31, layers=3, heads=4, kv_heads=2, width=16, hidden=21)
PROMPTS = [[1, 2, 3, 4, 5, 6, 7, 30, 0], [9], [3, 3, 8], [30, 29, 2, 2]]


def module_of(config):
    return gpt if isinstance(config, gpt.Config) else llama


@functools.cache
def params_of(config, seed=0):
    torch.manual_seed(seed)
    return optree.tree_map(lambda x: (x + 0.3 * torch.randn_like(x)).double(), module_of(config).init(config))


def engine_of(config=GPT, params=None, **options):
    """Small blocks and steps, so that prompts span several of both. The cache starts as NaN."""
    options = {"block_size": 4, "step_tokens": 4, "max_length": 48} | options
    engine = cf.inference.Engine(config, params or params_of(config), **options)
    engine._pipeline.allocate()
    for cache in cf.local(engine._pipeline.caches):
        cache.fill_(torch.nan)
    return engine


def logprobs_of(config, params, tokens):
    """Of the token after each."""
    return module_of(config).apply(params, torch.tensor([tokens]), config)[0].log_softmax(-1)


def greedy(config, params, prompt, count):
    """The tokens, and their log-probabilities."""
    tokens, logprobs = [], []
    for _ in range(count):
        best, token = logprobs_of(config, params, prompt + tokens)[-1].max(0)
        tokens.append(int(token))
        logprobs.append(float(best))
    return tokens, logprobs


def outcomes(requests):
    return [(made.tokens, made.logprobs) for request in requests for made in request.completions]


def is_empty(engine):
    stats = engine.stats
    return (stats.free_blocks, stats.waiting, stats.running, engine.busy) == (stats.blocks, 0, 0, False)
