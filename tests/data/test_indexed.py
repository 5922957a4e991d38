import itertools
import pickle
import struct

import numpy
import pytest
import torch

import colofunc as cf
from colofunc.data import IndexedDataset, write_indexed

SEQUENCES, BOUNDS = [[1, 2, 3], [], [4], [5, 6], [100, 7]], [0, 3, 3, 5]


def megatron_files(code=8, dtype="<u2", sequences=SEQUENCES, modes=b""):
    """The format, written out from its description."""
    lengths, count = list(map(len, sequences)), len(sequences)
    offsets = [numpy.dtype(dtype).itemsize * sum(lengths[:number]) for number in range(count)]
    index = b"MMIDIDX\0\0" + struct.pack(f"<QBQQ{count}i{count}q4q", 1, code, count, 4, *lengths, *offsets, *BOUNDS)
    return index + modes, numpy.array([*itertools.chain(*sequences)], dtype).tobytes()


def saved(folder, index, data):
    (folder / "é set.v1.idx").write_bytes(index)
    (folder / "é set.v1.bin").write_bytes(data)
    return folder / "é set.v1"


@pytest.mark.parametrize(
    ("code", "dtype"),
    [(1, "u1"), (2, "i1"), (3, "<i2"), (4, "<i4"), (5, "<i8"), (8, "<u2"), *itertools.product((6, 7), ("<f4", "<f8"))],
)
def test_every_dtype_reads(code, dtype, tmp_path):
    dataset = IndexedDataset(saved(tmp_path, *megatron_files(code, dtype)))
    assert [row.tolist() for row in dataset] == SEQUENCES and dataset[-1].tolist() == SEQUENCES[-1]
    assert dataset[0].dtype == {"<f4": torch.float32, "<f8": torch.float64}.get(dtype, torch.int64)
    assert dataset.documents.tolist() == BOUNDS and dataset.modes is None and dataset.tokenizer is None


def test_a_slice_is_a_dataset_and_a_pickle_holds_no_tokens(tmp_path):
    prefix = saved(tmp_path, *megatron_files(sequences=[[9] * 5000, *SEQUENCES[1:]], modes=bytes(range(5))))
    whole = IndexedDataset(f"{prefix}.idx")
    part = pickle.loads(pickle.dumps(whole[1:][1:4]))
    assert [row.tolist() for row in part] == SEQUENCES[2:] and part.tokens.tolist() == [4, 5, 6, 100, 7]
    assert part.modes.tolist() == [2, 3, 4] and part.documents.tolist() == [0, 1, 1, 3]
    assert len(pickle.dumps(whole)) < 1000 and len(whole[4:2]) == len(whole[4:2].tokens) == 0


@pytest.mark.parametrize(("vocabulary", "code", "dtype"), [(65499, 8, "<u2"), (65500, 4, "<i4")])
def test_we_write_megatrons_bytes(vocabulary, code, dtype, tmp_path):
    documents = [SEQUENCES[:3], iter([]), map(torch.tensor, SEQUENCES[3:])]
    write_indexed(tmp_path / "new" / "a", documents, vocabulary=vocabulary)
    found = {path.name: path.read_bytes() for path in (tmp_path / "new").iterdir()}
    assert found == dict(zip(("a.idx", "a.bin"), megatron_files(code, dtype)))


def test_an_index_cut_anywhere_is_called_truncated(tmp_path):
    index, data = megatron_files()
    for size in range(len(index)):
        with pytest.raises(cf.Error, match=r"v1\.idx is truncated"):
            IndexedDataset(saved(tmp_path, index[:size], data))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda index, data: (index, data[:-1]), r"v1.bin is truncated: it has 15 bytes, and its index describes 16"),
        (lambda index, data: (index, data * 2), "v1.bin is too long"),
        (lambda index, data: (index + bytes(9), data), "v1.idx is too long"),
        (lambda index, data: (b"version https://git-lfs", data), "not a Megatron index"),
        (lambda index, data: (index[:9] + b"\2" + index[10:], data), "version 2"),
        (lambda index, data: (index[:17] + b"\x09" + index[18:], data), "dtype code 9"),
        (lambda index, data: (index[:34] + b"\7" + index[35:], data), "v1.idx is damaged"),
        (lambda index, data: (index[:-8] + struct.pack("<q", 6), data), "v1.idx is damaged"),
    ],
)
def test_damage_is_named(damage, message, tmp_path):
    with pytest.raises(cf.Error, match=message):
        IndexedDataset(saved(tmp_path, *damage(*megatron_files())))


@pytest.mark.parametrize(
    ("document", "message"), [([1, 10], "document 1 has the token 10"), ([-1], "token -1"), ([0.5], "integers")]
)
def test_a_failed_write_leaves_the_old_files(document, message, tmp_path):
    write_indexed(tmp_path / "a", [[1, 2]], vocabulary=10)
    with pytest.raises(cf.Error, match=message):
        write_indexed(tmp_path / "a", [[3], document], vocabulary=10)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.bin", "a.idx"]
    assert IndexedDataset(tmp_path / "a").tokens.tolist() == [1, 2]


def test_a_lone_bin_is_neither_read_nor_replaced(tmp_path):
    (tmp_path / "model.bin").write_bytes(b"weights")
    with pytest.raises(cf.Error, match=r"Cannot read .*model.idx"):
        IndexedDataset(tmp_path / "model")
    with pytest.raises(cf.Error, match=r"model.bin exists and has no index"):
        write_indexed(tmp_path / "model", [[1]], vocabulary=2)
