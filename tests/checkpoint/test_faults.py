"""Kills, full disks, damage, and other people's files."""

import errno
import itertools
import json
import os
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
from simulator import simulate

import colofunc as cf
from colofunc.checkpoint import files, latest, load, manifest, save, wait

CALLS = ("fsync", "rename", "replace", "unlink", "rmdir")


def numbered(number):
    return {"x": torch.full((4, 300), number), "number": number}


def number_at(path):
    found = load(path)
    torch.testing.assert_close(found, numbered(found["number"]))
    return found["number"]


def before_each_call(monkeypatch, act):
    busy = threading.Lock()

    def watched(name, real):
        def call(*args, **kwargs):
            if busy.acquire(blocking=False):
                try:
                    act(name, *args)
                finally:
                    busy.release()
            return real(*args, **kwargs)

        return call

    for name in CALLS:
        monkeypatch.setattr(os, name, watched(name, getattr(os, name)))


@pytest.mark.parametrize("name", ["first", "second"])
def test_a_kill_at_any_moment_leaves_a_whole_checkpoint(tmp_path, monkeypatch, name):
    """A copy of the folder before each call is what a kill at that moment would leave."""
    run, moments = tmp_path / "run", []
    save(run / "first", numbered(1))
    with monkeypatch.context() as patch:
        before_each_call(patch, lambda *_: moments.append(shutil.copytree(run, tmp_path / str(len(moments)))))
        simulate({"dp": 2}, lambda mesh: save(run / name, cf.place(numbered(2), cf.P("dp"), mesh=mesh), keep=1))
    found = [number_at(latest(moment)) for moment in moments]
    assert found == sorted(found) and found.count(1) > 4 and found.count(2) > 1
    for moment in moments:  # and the next save clears away what was left
        save(moment / "first", numbered(3), keep=1)
        assert len([path for path in moment.rglob("*") if path.is_file()]) == 2


def test_everything_is_synced_before_the_rename_that_commits_and_the_folder_after_it(tmp_path, monkeypatch):
    events = []
    before_each_call(
        monkeypatch, lambda name, what, *_: events.append(os.fstat(what).st_ino if name == "fsync" else name)
    )
    save(run := tmp_path / "new" / "run", numbered(1))
    before, after = events[: events.index("replace")], events[events.index("replace") :]
    assert {path.stat().st_ino for path in (tmp_path, *tmp_path.rglob("*"))} <= set(before)
    assert run.stat().st_ino in after


@pytest.mark.parametrize("background", [False, True])
def test_a_full_disk_at_any_moment_leaves_the_old_checkpoint_or_the_new_one(tmp_path, monkeypatch, background):
    for moment in itertools.count():
        save(tmp_path, numbered(1))
        calls = itertools.count()

        def fail(name, *_, calls=calls, moment=moment):
            if name in CALLS[:3] and next(calls) == moment:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        with monkeypatch.context() as patch:
            before_each_call(patch, fail)
            try:
                save(tmp_path, numbered(2), background=background)
                wait()
                break
            except cf.Error as error:
                assert "No space left" in str(error) and str(tmp_path) in str(error)
        assert number_at(tmp_path) == 2 or len(os.listdir(tmp_path)) == 2
    assert moment > 4 and number_at(tmp_path) == 2


def test_a_background_save_keeps_the_values_that_it_was_given(tmp_path, monkeypatch):
    go, write, tree = threading.Event(), files.write, numbered(1)
    monkeypatch.setattr(files, "write", lambda *args, **kwargs: go.wait(20) and write(*args, **kwargs))
    save(tmp_path, tree, background=True)
    tree["x"].zero_()
    tree["number"] = 0
    assert not (tmp_path / "manifest.json").exists()
    go.set()
    assert number_at(tmp_path) == 1


def test_a_background_save_ends_before_the_process_and_its_failure_is_the_exit_status(tmp_path):
    script = """if True:
        import sys, time, torch, colofunc as cf
        from colofunc.checkpoint import files, folders
        write, commit = files.write, folders.commit
        files.write = lambda *args, **kwargs: time.sleep(0.3) or write(*args, **kwargs)
        folders.commit = lambda *args: commit(*args) and 1 / 0
        cf.checkpoint.save(sys.argv[1], torch.ones(2), background=True)
    """
    done = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert done.returncode == 1 and "A background save failed" in done.stderr and load(tmp_path).tolist() == [1, 1]


def test_a_change_to_any_byte_is_noticed(tmp_path):
    save(tmp_path, tree := {"x": torch.arange(5), "y": torch.ones(2), "rate": 0.25})
    for file in tmp_path.iterdir():
        data = file.read_bytes()
        for index in [index for index, byte in enumerate(data) if byte != ord(" ") or index % 500 == 0]:
            file.write_bytes(data[:index] + bytes([data[index] ^ 1]) + data[index + 1 :])
            with pytest.raises(cf.Error, match=file.name):
                load(tmp_path)
        for broken in (b"", data[:7], data[:-2], data + b"0"):
            file.write_bytes(broken)
            with pytest.raises(cf.Error, match=file.name):
                load(tmp_path)
        file.write_bytes(data)
    torch.testing.assert_close(load(tmp_path), tree)


def test_files_that_changed_places_are_noticed(tmp_path):
    simulate({"dp": 2}, lambda mesh: save(tmp_path, cf.place(torch.arange(4), cf.P("dp"), mesh=mesh)))
    first, second = sorted(tmp_path.glob("*.safetensors"))
    shutil.copy(first, second)
    with pytest.raises(cf.Error, match=f"{second.name} is damaged"):
        load(tmp_path)


def edit_manifest(folder, **changes):
    content = json.loads((folder / "manifest.json").read_text()) | changes
    del content["checksum"]
    (folder / "manifest.json").write_text(json.dumps(content | {"checksum": manifest._checksum(content)}))


def test_nothing_outside_the_folder_is_read(tmp_path):
    save(run := tmp_path / "run", numbered(1))
    file = next(run.glob("*.safetensors"))
    file.symlink_to(file.rename(tmp_path / file.name))
    with pytest.raises(cf.Error, match="leads out of"):
        load(run)
    edit_manifest(run, id="/../../elsewhere")
    with pytest.raises(cf.Error, match=r"manifest.json is damaged"):
        load(run)


def test_a_newer_format_is_neither_loaded_nor_passed_over_nor_deleted(tmp_path):
    save(tmp_path / "new", numbered(1))
    edit_manifest(tmp_path / "new", version=2)
    save(tmp_path / "old", numbered(2), keep=1)
    for call in (lambda: load(tmp_path / "new"), lambda: latest(tmp_path)):
        with pytest.raises(cf.Error, match=r"manifest.json has format version 2.*Upgrade"):
            call()


@pytest.mark.parametrize(
    "change",
    [
        {"version": 0},
        {"version": True},
        {"tree": {"array": "x"}},
        {"tensors": {"x": {"dtype": "int8", "shape": [2**62, 9], "cuts": [[[2**62]], [[9]]], "files": [0]}}},
    ],
)
def test_a_manifest_that_another_program_got_wrong_is_named(tmp_path, change):
    save(tmp_path, {"x": torch.ones(2, dtype=torch.bfloat16)})
    edit_manifest(tmp_path, **change)
    with pytest.raises(cf.Error, match=r"manifest.json is damaged"):
        load(tmp_path)


@pytest.mark.parametrize("outer", [[2**40], [2, 2**40]])
def test_a_huge_factor_is_refused_at_once(tmp_path, outer):
    save(tmp_path, {"x": torch.ones(2)})
    huge = {"dtype": "float32", "shape": [2 * sum(outer)], "cuts": [[outer, [1, 1]]], "files": [0, 0] * len(outer)}
    edit_manifest(tmp_path, tensors={"x": huge})
    for call in (load, lambda path: manifest.Manifest(path).verify()):
        with pytest.raises(cf.Error, match=rf"lacks the float32\[{2**40}\] of x that manifest.json lists"):
            call(tmp_path)
    edit_manifest(
        tmp_path, tensors={"x": huge | {"shape": [*huge["shape"], 0], "cuts": [*huge["cuts"], [[]]], "files": []}}
    )
    assert load(tmp_path)["x"].shape == (2 * sum(outer), 0)


def test_latest_finds_a_checkpoint_that_is_always_saved_to_one_path(tmp_path):
    for name in ("best", "", "best"):
        save(tmp_path / name, numbered(1))
        assert latest(tmp_path) == tmp_path / name


def test_latest_is_the_last_saved_that_is_whole(tmp_path):
    assert latest(tmp_path) is None and latest(tmp_path / "absent") is None
    for name in ("step-9", "step-10", "step-2", "step-3", "step-4"):
        save(tmp_path / name, numbered(1))
    (tmp_path / "step-4" / "manifest.json").unlink()
    os.truncate(next((tmp_path / "step-3").glob("*.safetensors")), 5000)
    os.utime(tmp_path / "step-9" / "manifest.json", (2e9, 2e9))
    with pytest.warns(match="passes over.*step-3"):
        assert latest(tmp_path) == tmp_path / "step-2"


def test_keep_deletes_only_what_we_wrote(tmp_path, monkeypatch):
    run, theirs = tmp_path / "run", ["notes.txt", "step-0/notes.txt", "app/manifest.json", "model/model.safetensors"]
    for name in theirs:
        (run / name).parent.mkdir(parents=True, exist_ok=True)
        (run / name).write_text("{}")
    save(tmp_path / "elsewhere", numbered(9))
    (run / "link").symlink_to(tmp_path / "elsewhere")
    for number in range(4):
        monkeypatch.setattr(time, "time_ns", lambda number=number: 1000 - number)  # the clock goes backwards
        save(run / f"step-{number}", numbered(number), keep=2)
    assert sorted(os.listdir(run)) == ["app", "link", "model", "notes.txt", "step-0", "step-2", "step-3"]
    assert os.listdir(run / "step-0") == ["notes.txt"] and all((run / name).read_text() == "{}" for name in theirs)
    with pytest.raises(cf.Error, match="is a link"):
        save(run / "link", numbered(0), keep=1)
    assert number_at(run / "link") == 9 and latest(run) == run / "step-3"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: save("file", 1), "not a folder"),
        (lambda: save("file/run", 1), "Not a directory"),
        (lambda: save("app", 1), "not a checkpoint's"),
        (lambda: save({"x": 1}, "run"), "must be a path"),
        (lambda: save("s3://bucket/run", 1), "is a URL"),
        (lambda: save("run", 1, keep=0), "keep must be a positive"),
        (lambda: load("runs/absent"), "no such folder"),
        (lambda: load("file"), "it is a file"),
        (lambda: load("app"), "no checkpoint in"),
        (lambda: load("runs"), "The newest is .*first"),
        (lambda: load("runs/first", partial=True), "needs like"),
        (lambda: latest("file"), "Not a directory"),
    ],
)
def test_a_mistake_is_explained_and_changes_nothing(tmp_path, monkeypatch, call, message):
    monkeypatch.chdir(tmp_path)
    save("runs/first", 1)
    Path("app").mkdir()
    for name in ("file", "app/manifest.json"):
        Path(name).write_text("{}")
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
    with pytest.raises(cf.Error, match=message):
        call()
    assert before == {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}


def test_launch_raises_the_failure_of_a_background_save_that_nobody_waited_for(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(cf.Error, match="A background save failed"):
        cf.launch(lambda: save(tmp_path / "file", 1, background=True), 2)
