"""Greedy and beam outputs, token for token."""

import shutil
from collections import Counter

import pytest
import torch
import transformers
from harness import on_mesh
from inference.decoding import PROMPTS, engine_of, is_empty

import colofunc as cf

NAME = "distilbert/distilgpt2"
TEXTS = ["The capital of France is", "Once upon a time, in a café far away,", "def"]


def theirs(model, prompt, **options):
    """The new tokens of each sequence, without the padding, and the beams' scores."""
    options |= {"do_sample": False, "return_dict_in_generate": True, "output_scores": True, "pad_token_id": 0}
    tokens = torch.tensor([prompt])
    found = model.generate(tokens, attention_mask=torch.ones_like(tokens), **options)
    rows = found.sequences[:, len(prompt) :].tolist()
    if options.get("num_beams", 1) == 1:
        return rows, None
    return [row[:count] for row, count in zip(rows, (found.beam_indices >= 0).sum(1))], found.sequences_scores.tolist()


@pytest.fixture(scope="module")
def tiny():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=31, initializer_range=0.4, **sizes))
    letters = cf.data.Tokenizer("characters", alphabet="abcdefghijklmnopqrstuvwxyz .,!?")
    return model.double().eval(), engine_of(*cf.models.from_huggingface(model), tokenizer=letters)


def frequent(engine, count):
    """Tokens that beams do come to."""
    made = Counter(token for request in engine.beam_search(PROMPTS, max_tokens=9) for token in request.tokens)
    return [token for token, _ in made.most_common(count)]


@pytest.mark.parametrize(("width", "penalty", "count"), [(2, 1.0, 4), (4, 2.0, 3), (3, 0.0, 2), (3, -1.0, 1)])
def test_beams_that_end(tiny, width, penalty, count):
    (model, engine), ends = tiny, frequent(tiny[1], count)
    requests = engine.beam_search(PROMPTS, beam_width=width, length_penalty=penalty, stop_tokens=ends, max_tokens=9)
    options = {"num_beams": width, "num_return_sequences": width, "length_penalty": penalty, "eos_token_id": ends}
    for prompt, request in zip(PROMPTS, requests):
        tokens, scores = theirs(model, prompt, max_new_tokens=9, **options)
        assert [beam.tokens for beam in request.completions] == tokens
        assert [beam.score for beam in request.completions] == pytest.approx(scores, rel=1e-5)
    assert "stop" in {beam.finish_reason for request in requests for beam in request.completions}
    assert is_empty(engine)


def test_a_stop_string_ends_a_beam_as_a_stop_token_does(tiny):
    (_, engine), ends = tiny, frequent(tiny[1], 1)
    stops = {"stop_tokens": ends}, {"stop": engine.tokenizer.decode(ends)}
    by_token, by_text = (engine.beam_search(PROMPTS, beam_width=3, max_tokens=9, **stop) for stop in stops)
    for first, second in zip(by_token, by_text):
        assert [(x.tokens, x.text) for x in first.completions] == [(x.tokens, x.text) for x in second.completions]


@pytest.fixture(scope="module")
def distilgpt2(tmp_path_factory):
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"the Hugging Face hub is out of reach: {error}")
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    prompts = tokenizer(TEXTS).input_ids
    greedy = [theirs(model, prompt, max_new_tokens=8)[0][0] for prompt in prompts]
    beams = [theirs(model, prompt, max_new_tokens=6, num_beams=3, num_return_sequences=3)[0] for prompt in prompts]
    (config, params), folder = cf.models.from_huggingface(model), tmp_path_factory.mktemp("distilgpt2") / "weights"
    cf.checkpoint.save(folder, params)
    yield config, folder, (greedy, tokenizer.batch_decode(greedy), beams)
    shutil.rmtree(folder)


@pytest.mark.timeout(900)  # the first run downloads the model
@pytest.mark.parametrize("sizes", [{}, {"tp": 2}, {"pp": 2}], ids=str)
def test_distilgpt2(distilgpt2, sizes):
    config, folder, expected = distilgpt2

    def work(mesh):
        params = cf.checkpoint.load(folder, lazy=True)
        engine = cf.inference.Engine(config, params, tokenizer=NAME, mesh=mesh, step_tokens=12)
        greedy = [engine.submit(text, temperature=0, max_tokens=8) for text in TEXTS]
        beams = engine.beam_search(TEXTS, beam_width=3, max_tokens=6)
        while engine.busy:
            engine.step()
        return [x.tokens for x in greedy], [x.text for x in greedy], [[b.tokens for b in x.completions] for x in beams]

    for found in on_mesh(sizes, work) if sizes else [work(None)]:
        assert found == expected
