import pickle
from collections import Counter
from fractions import Fraction

import pytest
import torch

import colofunc as cf
from colofunc.data import bert_masking, blend, pack, split, write_indexed

SEQUENCES = [[0, 1, 2], [], [3], [4, 5, 6, 7, 8, 9], [10, 11]]


@pytest.mark.parametrize("indexed", [False, True])
def test_packed_rows_have_each_target_once(indexed, tmp_path):
    source = write_indexed(tmp_path / "a", [[99], *SEQUENCES], vocabulary=100)[1:] if indexed else SEQUENCES
    rows = [{key: x.tolist() for key, x in row.items()} for row in pack(source, 5)]
    assert rows == [{"tokens": [*range(at, at + 5)], "targets": [*range(at + 1, at + 6)]} for at in (0, 5)]
    assert [row["tokens"][0] for row in pack(source, 5, stride=1)] == [*range(7)]
    first, second = pack(source, 5, positions=True)
    assert first["positions"].tolist() == [0, 1, 2, 0, 0] and first["targets"].tolist() == [1, 2, -100, -100, 5]
    assert second["positions"].tolist() == [0, 1, 2, 3, 4] and second["targets"].tolist() == [6, 7, 8, 9, -100]
    with pytest.raises(cf.Error, match="position 5, has the token 10, which is outside the vocabulary of 10"):
        list(pack(source, 5, vocabulary=10))
    with pytest.raises(cf.Error, match="12 tokens are too few for a row of 12"):
        pack(source, 12)


def test_a_split_keeps_documents_whole(tmp_path):
    dataset = write_indexed(tmp_path / "a", [[[1], [2], [3]], [[4], [5]], [6], [7]], vocabulary=8)
    assert [part.tokens.tolist() for part in split(dataset, (2, 1, 1))] == [[1, 2, 3, 4, 5], [6], [7]]
    assert [list(part) for part in split(list("abcdefghij"), (0.7, 0.1, 0.2))] == [list("abcdefg"), ["h"], ["i", "j"]]
    with pytest.raises(cf.Error, match="4 documents are too few"):
        split(dataset, (99, 1))
    with pytest.raises(cf.Error, match="positive numbers"):
        split(dataset, (1, float("nan")))


@pytest.mark.parametrize("weights", [("0.5", "0.25", "0.25"), ("0.1", "0.6", "0.3"), ("3", "97", "11", "1")])
def test_a_blend_picks_the_set_that_is_furthest_behind(weights):
    shares = [Fraction(weight) / sum(map(Fraction, weights)) for weight in weights]
    counts, expected = [0] * len(shares), []
    for step in range(500):
        behind = [share * max(step, 1) - count for share, count in zip(shares, counts)]
        expected.append(behind.index(max(behind)))
        counts[expected[-1]] += 1
    assert list(blend([[number] for number in range(len(shares))], list(map(float, weights)), size=500)) == expected


def test_a_blend_uses_a_set_up_before_it_repeats():
    found = list(blend([range(30), range(100, 104)], (3, 1)))
    assert sorted(x for x in found if x < 100) == [*range(30)] and found[-1] < 100
    assert set(Counter(x for x in found if x >= 100).values()) == {2, 3}
    assert blend([range(10**12), range(5)], (1, 1))[10**12] in range(10**12)


def test_masking_has_berts_proportions():
    mask, generator = bert_masking(mask=1, vocabulary=1000, special=[0]), torch.Generator().manual_seed(0)
    tokens = torch.cat([torch.zeros(50, dtype=torch.int64), torch.arange(2, 202)])
    rows = [mask({"tokens": tokens, "other": 7}, generator) for _ in range(300)]
    shown, targets = (torch.stack([row[key] for row in rows]) for key in ("tokens", "targets"))
    chosen, original = targets != -100, tokens.expand(300, -1)
    assert (chosen.sum(1) == 30).all() and not chosen[:, :50].any() and rows[0]["other"] == 7
    assert torch.equal(targets[chosen], original[chosen]) and torch.equal(shown[~chosen], original[~chosen])
    shares = [(shown[chosen] == each).double().mean().item() for each in (1, original[chosen], 0)]
    assert shares == [pytest.approx(0.8, abs=0.015), pytest.approx(0.1, abs=0.015), 0]
    assert (mask([5, 6], generator)["targets"] != -100).sum() == 1
    assert mask([0, 0], generator)["targets"].tolist() == [-100, -100]


def test_whole_words_are_masked_together():
    mask, generator = bert_masking(mask=0, vocabulary=9, continuations=[7, 8]), torch.Generator().manual_seed(0)
    for _ in range(20):
        words = (mask(torch.tensor([1, 7, 8] * 20), generator)["targets"] != -100).view(20, 3)
        assert torch.equal(words.all(1), words.any(1)) and words.sum() == 9
    assert mask([1, 7, 8], generator)["targets"].tolist() == [1, 7, 8]


def test_packed_tokens_travel_to_a_rank_without_a_copy(tmp_path):
    dataset = cf.data.write_indexed(tmp_path / "a", [torch.arange(50_000)], vocabulary=50_000)
    _, nothing, held_out = cf.data.split(dataset.tokens, (1, 0, 1))
    sent = pickle.dumps(cf.data.pack(held_out, 2))
    assert len(sent) < 2000 and not len(nothing)
    assert pickle.loads(sent)[1]["tokens"].tolist() == [25_002, 25_003]
