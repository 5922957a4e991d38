"""The sampler against transformers' filters, and the text of a stream."""

import random

import pytest
import scipy.stats
import tokenizers
import torch
from transformers.generation import logits_process

from colofunc.data import Tokenizer
from colofunc.inference import Settings, sampling
from colofunc.inference.text import Text


def drawn(logits, settings, count, made=()):
    asks = [sampling.Ask(settings, 0, key=(seed,), made=made) for seed in range(count)]
    return sampling.pick(logits.expand(count, -1), asks, 0)[:, 0].long()


def filtered(logits, temperature=1.0, top_k=0, top_p=1.0):
    scores = logits[None] / temperature
    scores = logits_process.TopKLogitsWarper(top_k)(None, scores) if top_k else scores
    return logits_process.TopPLogitsWarper(top_p)(None, scores)[0].softmax(0)


LOGITS = torch.randn(1500, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


@pytest.mark.parametrize(
    "options", [{}, {"temperature": 0.6, "top_k": 7}, {"top_p": 0.7}, {"temperature": 2.0, "top_k": 9, "top_p": 0.6}]
)
def test_draws_follow_the_filtered_distribution(options):
    logits, count = LOGITS[:23], 3000
    counts, chances = drawn(logits, Settings(**options), count).bincount(minlength=23), filtered(logits, **options)
    assert not counts[chances == 0].any()
    assert scipy.stats.chisquare(counts[chances > 0], count * chances[chances > 0]).pvalue > 1e-3


def test_each_row_keeps_its_own_tokens_however_many():
    limits = [(1500, 0.001), (1500, 0.5), (1500, 0.99), (1500, 1.0), (3, 1.0), (80, 0.9), (2, 0.0)]
    scores = LOGITS.expand(len(limits), -1)
    kept = scores >= sampling._least_kept(scores, scores.exp(), limits)
    assert kept.equal(torch.stack([filtered(LOGITS, top_k=k, top_p=p) > 0 for k, p in limits]))


def test_extremes_take_the_likeliest_token():
    for options in ({"temperature": 1e-300}, {"top_k": 1}, {"top_p": 0}, {"top_p_decay": 0}):
        assert drawn(LOGITS.float(), Settings(**options), 20, made=[0]).eq(LOGITS.argmax()).all()
    decaying = Settings(top_p=0.8, top_p_decay=0.5, top_p_bound=0.15)
    assert [decaying.top_p_after(count) for count in range(4)] == [0.8, 0.4, 0.2, 0.15]


def test_biases_and_penalties_move_the_choice_and_not_the_log_probability():
    logits, made = torch.tensor([[3.0, 2.5, 1.0, 0.0]]), [0, 0, 1]
    for options, token in [
        ({"presence_penalty": 1.9}, 0),
        ({"presence_penalty": 2.1}, 2),
        ({"frequency_penalty": 0.6}, 1),
        ({"logit_bias": {3: 3.1}}, 3),
        ({"logit_bias": {0: 1}, "frequency_penalty": 0.6}, 0),
    ]:
        found = sampling.pick(logits, [sampling.Ask(Settings(temperature=0, **options), 0, made=made)], 0)
        assert found.tolist() == [[token, logits.log_softmax(1)[0, token]]]


def test_rounding_of_the_logits_hardly_ever_changes_a_draw():
    noise = torch.randn(1500, generator=torch.Generator().manual_seed(1), dtype=torch.float64)
    assert drawn(LOGITS, Settings(), 1000).ne(drawn(LOGITS + 1e-4 * noise, Settings(), 1000)).sum() <= 1


def test_a_stream_shows_no_part_of_a_stop_or_of_a_character():
    draw, tokenizer = random.Random(0), Tokenizer("bytes")
    for _ in range(500):
        data = b"".join(draw.choices([b"a", b"b", "é".encode(), "😀".encode(), b"\xf0", b"\x9f"], k=8))
        stops = ["".join(draw.choices("abé", k=draw.randint(1, 3))) for _ in range(draw.randint(0, 2))]
        whole, text, shown = data.decode(errors="replace"), Text(tokenizer, [draw.randrange(256)], stops), ""
        ends = [(whole.find(stop) + len(stop), whole.find(stop)) for stop in stops if stop in whole]
        for token in data:
            shown += "" if text.stopped else text.add(token)
        assert (shown + text.end(), text.stopped) == (whole[: min(ends)[1]] if ends else whole, bool(ends))


def test_a_sentencepiece_tokenizer_keeps_its_spaces(tmp_path):
    pieces = ["▁to", "▁be", "▁", *(f"<0x{byte:02X}>" for byte in "é€".encode())]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({x: i for i, x in enumerate(pieces)}, [], byte_fallback=True))
    steps = tokenizers.decoders
    backend.decoder = steps.Sequence([steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1)])
    backend.save(path := str(tmp_path / "tokenizer.json"))
    text = Text(Tokenizer(path), [0])
    assert [text.add(token) for token in (1, 2, 3, 4, 5, 6, 7, 0)] == [" be", " ", "", "é", "", "", "€", " to"]
    text = Text(Tokenizer(path), [0, 3, 4, 5, 6, 7])  # whose last tokens start inside a character
    assert text.add(1) == " be"
