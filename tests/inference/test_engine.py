"""Batching, blocks, and the calls."""

import collections
import dataclasses
import itertools
import math
import random
from unittest import mock

import optree
import pytest
import torch
from harness import assert_close
from inference.decoding import GPT, LLAMA, PROMPTS, engine_of, greedy, is_empty, logprobs_of, outcomes, params_of
from interpreted import interpreted
from simulator import simulate

import colofunc as cf
from colofunc.api.runner import Runner
from colofunc.inference import Engine, Settings, sampling

ONE_LAYER = dataclasses.replace(LLAMA, layers=1)
LETTERS = cf.data.Tokenizer("characters", alphabet="abcdefghijklmnopqrstuvwxyz .,!?")


@pytest.fixture(scope="module")
def shared():
    return engine_of(tokenizer=LETTERS, blocks=10)


@pytest.fixture
def engine(shared):
    yield shared
    assert is_empty(shared)


def drained(engine):
    updates = []
    while engine.busy:
        updates += engine.step()
    return updates


def mixed_requests(count):
    draw = random.Random(0)
    kinds = [
        {"temperature": 0, "max_tokens": 25},
        {"top_p": 0.9, "max_tokens": 25},
        {"top_k": 5, "top_p": 0.8, "n": 2, "top_logprobs": 3},
        {"beam_width": 3, "n": 2, "stop_tokens": [5, 8], "top_logprobs": 1},
        {"temperature": 2, "frequency_penalty": 1, "stop_tokens": [0, 1, 2], "n": 3, "prompt_logprobs": True},
        {"max_tokens": 0, "prompt_logprobs": True, "top_logprobs": 2},
    ]
    return [
        (draw.choices(range(31), k=draw.randint(1, 9)), Settings(**{"max_tokens": 8, "seed": seed} | kind))
        for seed, kind in zip(range(count), itertools.cycle(kinds))
    ]


def everything(request):
    made = [(x.tokens, x.logprobs, x.top_logprobs, x.score, len(x.finish_reason)) for x in request.completions]
    return made, request.prompt_logprobs, request.prompt_top_logprobs


def test_the_order_of_a_dict_changes_nothing():
    params = params_of(ONE_LAYER)
    engine, (layer,) = engine_of(ONE_LAYER, params), params["layers"]
    expected = everything(engine.generate([[1, 2, 3]], max_tokens=3, temperature=0)[0])
    engine.params = params | {"layers": [layer | {"attention": collections.OrderedDict(layer["attention"])}]}
    assert everything(engine.generate([[1, 2, 3]], max_tokens=3, temperature=0)[0]) == expected


def test_the_callers_autocast_changes_nothing():
    params = optree.tree_map(torch.Tensor.float, params_of(ONE_LAYER))
    engine = engine_of(ONE_LAYER, params)
    expected = everything(engine.generate([[1, 2, 3]], max_tokens=3, temperature=0)[0])
    with torch.autocast("cpu"):
        assert everything(engine.generate([[1, 2, 3]], max_tokens=3, temperature=0)[0]) == expected


@pytest.mark.parametrize("sizes", [{"dp": 1}, {"pp": 2}])
def test_a_requests_results_do_not_depend_on_its_neighbours(sizes):
    """They join and leave at any step, and take each other's blocks."""
    asked, params = mixed_requests(12), params_of(ONE_LAYER)
    alone = engine_of(ONE_LAYER, step_tokens=1)
    expected = [everything(alone.generate([prompt], settings)[0]) for prompt, settings in asked]

    def work(mesh):
        engine, requests, updates = engine_of(ONE_LAYER, params, mesh=mesh, blocks=11, max_sequences=9), [], []
        for prompt, settings in asked:
            requests.append(engine.submit(prompt, settings))
            leaving = engine.submit(prompt, max_tokens=9)
            updates += engine.step() + engine.step()
            engine.cancel(leaving)
        updates += drained(engine)
        assert is_empty(engine) and engine.stats.paused
        for request in requests:
            for index, made in enumerate(request.completions):
                own = [update for update in updates if update.request is request and update.index == index]
                assert [token for update in own for token in update.tokens] == made.tokens
                assert [update.finish_reason for update in own] == [None] * (len(own) - 1) + [made.finish_reason]
        return [*map(everything, requests)]

    for found in simulate(sizes, work, alike=True):
        assert_close(found, expected)


def test_requests_wait_for_blocks_and_start_in_their_order(engine):
    requests = [engine.submit([1] * length, max_tokens=3) for length in (20, 36, 2, 2)]
    first = engine.step()
    assert engine.stats[:4] == (10, 9, 3, 1)  # the short ones do not pass the long one
    started = dict.fromkeys(update.request.id for update in first + drained(engine))
    assert list(started) == [request.id for request in requests]


@pytest.mark.parametrize("settings", [{}, {"n": 3}, {"beam_width": 2}])
@pytest.mark.parametrize("length", [1, 8, 9])
def test_a_request_may_fill_the_cache_and_no_more(engine, settings, length):
    (request,) = engine.generate([[1] * length], max_tokens=None, **settings)
    assert {(len(made.tokens), made.finish_reason) for made in request.completions} == {(len(request.tokens), "length")}
    with pytest.raises(cf.Error, match=r"^max_tokens .* the cache has 10 blocks"):
        engine.submit([1] * length, max_tokens=len(request.tokens) + 1, **settings)


def test_samples_share_their_prompts_blocks(engine):
    request = engine.submit([1] * 25, n=4, max_tokens=2, seed=0)
    while not request.completions[3].tokens:
        engine.step()
    assert engine.stats.free_blocks == 0 and len({made.tokens[0] for made in request.completions}) > 1
    drained(engine)


def test_scores_are_the_models_log_probabilities(engine):
    def scores(tokens):
        return logprobs_of(GPT, params_of(GPT), tokens)[range(len(tokens) - 1), tokens[1:]].tolist()

    assert_close(engine.score(PROMPTS), [*map(scores, PROMPTS)])
    (request,) = engine.generate(PROMPTS[:1], prompt_logprobs=True, top_logprobs=5, max_tokens=3, temperature=3)
    tokens, (made,) = request.prompt + request.tokens, request.completions
    assert_close(request.prompt_logprobs + made.logprobs, [None, *scores(tokens)])
    values, indices = logprobs_of(GPT, params_of(GPT), tokens[:-1]).topk(5)
    first, *tops = request.prompt_top_logprobs + made.top_logprobs
    assert first is None and [list(top) for top in tops] == indices.tolist()
    assert_close([list(top.values()) for top in tops], values.tolist())


def test_text_stops_and_streams(engine):
    settings = Settings(seed=3, max_tokens=12, temperature=5)
    (whole,) = engine.generate("to be", settings)
    assert whole.text == LETTERS.decode(whole.tokens) == "".join(engine.segments(whole.tokens))
    stop = whole.text[5:8]
    (cut,) = engine.generate("to be", settings, stop=stop)
    assert (cut.text, cut.tokens, cut.completions[0].finish_reason) == (whole.text[:5], whole.tokens[:8], "stop")
    assert "".join(engine.stream("to be", settings, stop=stop)) == cut.text
    (ended,) = engine.generate("to be", settings, stop_tokens=whole.tokens[:1])
    assert (ended.text, ended.tokens) == ("", whole.tokens[:1])
    pieces = engine.stream("to be", settings)
    next(pieces)
    pieces.close()


def test_seeds(engine):
    same, other, unseeded = (engine.generate([[1], [1]], seed=seed, max_tokens=9) for seed in (-5, 5, None))
    assert same[0].tokens == same[1].tokens != other[0].tokens and unseeded[0].tokens != unseeded[1].tokens


def test_one_call_keeps_other_requests_updates_for_step(engine):
    request = engine.submit(PROMPTS[0], max_tokens=2)
    engine.generate(PROMPTS[1:], max_tokens=4)
    assert [token for update in engine.step() for token in update.tokens] == request.tokens != []


def test_an_interrupt_or_a_freed_cache_loses_nothing(engine):
    requests = [engine.submit(prompt, temperature=0, max_tokens=6) for prompt in PROMPTS]
    with mock.patch.object(sampling, "pick", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        drained(engine)
    while not requests[1].tokens:
        engine.step()
    engine.free_cache()
    assert not engine._pipeline.caches
    with torch.inference_mode():
        engine.step()
    drained(engine)
    assert_close(outcomes(requests), [greedy(GPT, params_of(GPT), prompt, 6) for prompt in PROMPTS])


@pytest.mark.parametrize("config", [ONE_LAYER, dataclasses.replace(ONE_LAYER, experts=3, capacity_factor=None)])
def test_nan_fails_its_own_request_alone(config):
    params = optree.tree_map(torch.clone, params_of(config))
    params["embed"][0] = math.nan  # the token that pads batches, too
    prompts = [[1, 0, 2], [3, 4], [0], [5]]
    engine = engine_of(config, params, step_tokens=8)
    with pytest.warns(UserWarning, match="prompt 0: The logits after token 2 are NaN"):
        requests = engine.generate(prompts, max_tokens=1, temperature=0)
    assert [request.completions[0].finish_reason for request in requests] == ["error", "length"] * 2
    assert_close(outcomes(requests[1::2]), [greedy(config, params, prompt, 1) for prompt in prompts[1::2]])
    for settings in ({"top_p": 0.5, "n": 2}, {"beam_width": 2}):
        assert engine.submit([0], max_tokens=2, **settings) and drained(engine)[-1].request.error
    assert is_empty(engine)


@pytest.mark.filterwarnings("error")
def test_traces_are_few_whatever_the_depth():
    config = dataclasses.replace(GPT, layers=5)
    engine, compile = engine_of(config, step_tokens=24), Runner._compile
    with mock.patch.object(Runner, "_compile", autospec=True, side_effect=compile) as traced:
        for length in range(1, 30):
            engine.generate([[1] * length], max_tokens=2)
    assert traced.call_count == 2 * len([1, 2, 4, 8, 16, 24]) + 1


def test_bfloat16():
    params = optree.tree_map(torch.Tensor.bfloat16, params_of(ONE_LAYER))
    (request,) = engine_of(ONE_LAYER, params).generate(PROMPTS[3:], max_tokens=3, top_k=3)
    exact = logprobs_of(ONE_LAYER, params_of(ONE_LAYER), request.prompt + request.tokens)
    assert request.completions[0].logprobs == pytest.approx(exact[range(3, 6), request.tokens].tolist(), abs=0.1)


def test_the_triton_kernels_decode():
    params = optree.tree_map(torch.Tensor.float, params_of(ONE_LAYER))
    with interpreted() as launched:
        found = engine_of(ONE_LAYER, params).generate(PROMPTS[2:], temperature=0, max_tokens=2)
    expected = [greedy(ONE_LAYER, params_of(ONE_LAYER), prompt, 2) for prompt in PROMPTS[2:]]
    torch.testing.assert_close(outcomes(found), expected, rtol=0, atol=1e-4)
    assert {"write_slots", "attend_pages"} <= set(launched)


BAD = {
    "prompt": ["", [], [31], [-1], [1.0], [True], [[1]], None, b"a", "A", "\ud800", [1] * 49, [1] * 41],
    "max_tokens": [-1, 1.5, "3", True, 10**5000, 48],
    "n": [0, None],
    "temperature": [-0.1, math.nan, math.inf, "1", None],
    "top_k": [-1, 0.5],
    "top_p": [1.1, -1],
    "top_p_decay": [2],
    "top_p_bound": [2],
    "seed": [2**64, 0.5],
    "presence_penalty": [math.nan],
    "frequency_penalty": [1e3],
    "logit_bias": [[1], {31: 1}, {"1": 1}, {1: math.inf}],
    "stop": ["", [1], 3, ["a"] * 65, "a" * 1025],
    "stop_tokens": [3, [31], ["a"]],
    "prompt_logprobs": [1],
    "top_logprobs": [257],
    "beam_width": [0],
    "length_penalty": [2, math.nan],
    "settings": [{}],
    "temperatur": [1],
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_request_is_refused_by_name(engine, name):
    for value in BAD[name]:
        with pytest.raises(cf.Error, match=rf"^{name}\b"):
            engine.submit(**{"prompt": [1], "max_tokens": 1, name: value})


def test_a_cache_that_does_not_fit_names_the_remedy():
    with pytest.raises(cf.Error, match=r"no room for a cache .* Give fewer blocks"):
        Engine(GPT, params_of(GPT), blocks=2**20, block_size=2**24).generate([[1]], max_tokens=1)


def test_mistakes(engine):
    params = params_of(GPT)
    for call, message in [
        (lambda: engine.generate([[1], [99]], max_tokens=1), "prompt"),  # and the first is not queued
        (lambda: engine.submit([1], beam_width=2, top_k=3), "top_k is for sampling"),
        (lambda: engine.submit([1], beam_width=2, n=3), "n is 3"),
        (lambda: engine.submit([1], n=11, max_tokens=1), "for 11 sequences"),
        (lambda: Engine(cf.models.bert.Config(), params), "gpt.Config or llama.Config"),
        (lambda: Engine(LLAMA, params), "head  is missing"),
        (lambda: Engine(GPT, params | {"embed": params["embed"].float()}), "one dtype"),
        (lambda: Engine(GPT, params, max_length=49), "max_length"),
        (lambda: Engine(GPT, params, blocks=0), "blocks"),
        (lambda: Engine(GPT, params).submit("text"), "no tokenizer"),
        (lambda: Engine(GPT, params).submit([1], stop="a"), "stop needs text"),
    ]:
        with pytest.raises(cf.Error, match=message):
            call()
