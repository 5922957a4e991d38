import bz2
import codecs
import gzip
import itertools
import json
import lzma
import os
import threading
import tracemalloc
import unicodedata
from pydoc_data.topics import topics

import pytest
import tokenizers

import colofunc as cf
from colofunc.cli import main
from colofunc.data import Tokenizer, prepare, text

CLEAN = "Été, 夏 and 👩\u200d🎨.\n\n\tIndented,\u2028with a space at the end \n" * 9
RECORDS = "".join(json.dumps({"id": 1, "text": part}, ensure_ascii=False) + "\n" for part in CLEAN.split("\t"))

FORMS = {
    "utf-8": str.encode,
    "mark": lambda s: s.encode("utf-8-sig"),
    "joined marks": lambda s: s[:30].encode("utf-8-sig") + s[30:].encode("utf-8-sig"),
    "crlf": lambda s: s.replace("\n", "\r\n").encode(),
    "doubled crlf": lambda s: s.replace("\n", "\r\r\n").encode(),
    "cr": lambda s: s.replace("\n", "\r").encode(),
    "notepad": lambda s: codecs.BOM_UTF16_LE + s.replace("\n", "\r\n").encode("utf-16-le"),
    "utf-16-be": lambda s: codecs.BOM_UTF16_BE + s.encode("utf-16-be"),
    "utf-32": lambda s: s.encode("utf-32"),
    "separate accents": lambda s: unicodedata.normalize("NFD", s).encode(),
    "no last newline": lambda s: s[:-1].encode(),
    "blank lines around": lambda s: f"\n \n{s}\n\t\n".encode(),
    "ctrl-z": lambda s: s.encode() + b"\x1a",
    "gzip": lambda s: gzip.compress(s.encode("utf-16")),
    "bzip2": lambda s: bz2.compress(s.encode()),
    "xz": lambda s: lzma.compress(s.encode()),
}


@pytest.fixture
def prepared(tmp_path):
    """The documents that a file of these bytes gives, as text."""

    def run(data, name="my téxt (2).TXT", **options):
        (tmp_path / name).write_bytes(data)
        dataset = prepare(tmp_path / name, tmp_path / "out", **options)
        bounds = dataset.documents
        return [dataset.tokenizer.decode(dataset[start:stop].tokens) for start, stop in itertools.pairwise(bounds)]

    return run


@pytest.mark.parametrize("piece", [5, text.PIECE])
@pytest.mark.parametrize("form", FORMS)
def test_a_file_gives_the_same_tokens_however_it_was_saved(form, piece, prepared, monkeypatch):
    monkeypatch.setattr(text, "PIECE", piece)
    assert prepared(FORMS[form](CLEAN), tokenizer="characters") == [CLEAN]
    assert prepared(FORMS[form](RECORDS), "é b.JSONL.gz") == [part + "\n" for part in CLEAN.split("\t")]


def test_what_a_document_is(prepared):
    data = b"a\n  b \n\n \n\n c\n"
    assert prepared(data, documents="paragraph") == ["a\n  b \n", " c\n"]
    assert prepared(data, documents="line", end="|") == ["a|", "  b |", " c|"]
    records = b'{"body": "x"}\n\n{"body": ""}\n{"body": "y"}'
    assert prepared(records, key="body", end="") == ["x", "y"]
    assert prepared(records, key="body", documents="file") == [records.decode() + "\n"]
    assert prepared("café".encode("cp1252"), encoding="cp1252") == ["café\n"]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("txt", b"", "is empty"),
        ("txt", codecs.BOM_UTF8, "is empty"),
        ("txt", b" \r\n" * 500, "is blank"),
        ("txt", CLEAN.encode("utf-16-le"), "line 1, so it is .* UTF-16 with no byte-order mark"),
        ("txt", "one\r\ntwo\r\ncafé\r\n".encode("cp1252"), "not UTF-8: line 3 has the byte 0xe9"),
        ("txt", b"line\n" * 50_000 + b"\xff", "line 50001 has the byte 0xff"),
        ("txt", "one\ntwo".encode("utf-16")[:-1], "not UTF-16: line 2"),
        ("gz", gzip.compress(CLEAN.encode())[:-9], "damaged or cut short"),
        ("jsonl", b'{"text": "a"}\n\n{"text": "b', "line 3, is not JSON"),
        ("jsonl", b'{"body": "a"}', r"line 1, has no key 'text'.*\['body'\]"),
        ("jsonl", b'{"text": null}', "line 1, has null under 'text'"),
        ("jsonl", b'{"text": "\\ud83d"}', "line 1, has .* half of a character"),
        ("json", b'[{"text": "a"}]', "line 1, is .* no object"),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_a_file_that_cannot_be_read_is_named_and_leaves_nothing(name, data, message, prepared, tmp_path):
    with pytest.raises(cf.Error, match=f"bad.{name}.*{message}"):
        prepared(data, f"bad.{name}")
    assert os.listdir(tmp_path) == [f"bad.{name}"]


def test_an_input_is_never_replaced(prepared):
    with pytest.raises(cf.Error, match="both an input and an output"):
        prepared(b"text", "out.idx")


def test_a_pipe_is_read_once(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_text, args=["abba"], daemon=True).start()
    assert prepare(pipe, tmp_path / "out", tokenizer="characters").tokens.tolist() == [1, 2, 2, 1, 0]


@pytest.mark.parametrize(
    ("line", "documents"), [("word " * 20, "file"), ("word " * 200 + "\n", "line")], ids=["one", "many"]
)
def test_memory_does_not_grow_with_the_text(line, documents, tmp_path):
    def peak(size):
        (tmp_path / "a.txt").write_text(line * (size // len(line)))
        tracemalloc.start()
        prepare(tmp_path / "a.txt", tmp_path / "a", documents=documents, tokenizer="characters")
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    assert peak(8_000_000) < 1.1 * peak(2_000_000)


@pytest.fixture(params=["byte level", "marks the start"])
def bpe(request, tmp_path):
    found = tokenizers.Tokenizer(tokenizers.models.BPE())
    if request.param == "byte level":
        found.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    else:
        found.normalizer = tokenizers.normalizers.Prepend("▁")
        found.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=300, special_tokens=["</s>", "<stop>"], show_progress=False)
    found.train_from_iterator([topics["types"], "</s>"], trainer)
    found.enable_truncation(8)
    (tmp_path / "model").mkdir()
    found.save(str(tmp_path / "model" / "tokenizer.json"))
    found.no_truncation()
    return found


def test_a_long_text_has_the_tokens_that_it_has_whole(bpe, tmp_path, monkeypatch):
    monkeypatch.setattr(text, "PIECE", 200)
    (tmp_path / "a.txt").write_text(whole := topics["types"][:9000].strip(), "utf-8")
    dataset = prepare(tmp_path / "a.txt", tmp_path / "a", tokenizer=tmp_path / "model" / "tokenizer.json")
    assert len(dataset) > 40 and dataset.tokens.tolist() == [*bpe.encode(whole).ids, 0]


def test_text_that_spells_a_special_token_stays_text(bpe, tmp_path):
    (tmp_path / "model" / "tokenizer_config.json").write_text('{"eos_token": {"content": "<stop>"}}')
    tokenizer = Tokenizer(str(tmp_path / "model"))
    assert (tokenizer.end, tokenizer.mask, tokenizer.vocabulary) == (1, None, 300)
    assert tokenizer.encode("a </s> b").min() > 1


def test_the_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.txt").write_text("one\n\ntwo\n")
    assert main(["data", "prepare", "a.txt", "a.txt", "--out", "sets/a", "--documents", "paragraph"]) == 0
    assert "16 tokens in 4 documents" in capsys.readouterr().out
    for words, message in [
        ("b.txt", "Cannot read b.txt: there is no such file"),
        ("a.txt --tokenizer ./none.json", "Cannot load the tokenizer './none.json'"),
        ("a.txt --tokenizer a.txt", "Cannot load the tokenizer"),
        ("a.txt --encoding klingon", "no text encoding 'klingon'"),
        ("a.txt --out sets/", "is a folder"),
    ]:
        assert main(["data", "prepare", "--out", "sets/a", *words.split()]) == 2
        assert message in capsys.readouterr().err
    assert bytes(cf.data.IndexedDataset("sets/a")[3].tolist()) == b"two\n"


def test_records_are_known_by_a_long_first_line_and_by_a_named_key(tmp_path):
    (path := tmp_path / "a.txt").write_text('{"text": "' + "a" * 70_000 + '"}\n')
    assert len(cf.data.prepare(path, tmp_path / "a").tokens) == 70_001
    path.write_text('{"body": "a"}\n')
    with pytest.raises(cf.Error, match="has no key 'bdy'"):
        cf.data.prepare(path, tmp_path / "a", key="bdy")
