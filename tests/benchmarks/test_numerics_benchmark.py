"""The comparison of precisions reads text, and says when a run has missed."""

import pytest

from benchmarks import numerics


def test_a_short_run_learns_and_saves_bytes():
    tokens = numerics._tokens(None)
    result = numerics.cf.launch(numerics._train, numerics.RANKS, "1-bit Adam", tokens, 10)[0]
    assert result.held_out < 0.9 * (tokens.max() + 1).log()
    assert result.sent is None or result.sent < 1_600_000 / numerics.SAVING


@pytest.mark.parametrize(("loss", "sent", "status"), [(2.05, 5, 0), (2.07, 5, 1), (2.0, 6, 1)])
def test_a_miss_fails(monkeypatch, capsys, loss, sent, status):
    def launch(_, ranks, run, *args):
        return [numerics.Result(0, 2.0, 0, 100) if run == "fp32" else numerics.Result(0, loss, 0, sent)]

    monkeypatch.setattr(numerics.cf, "launch", launch)
    assert numerics.main([]) == status
    assert f"| fp8 | 0.0000 | {loss:.4f} | {loss / 2 - 1:+.2%} |" in capsys.readouterr().out


@pytest.mark.parametrize(("content", "message"), [(b"short", "a run needs"), (b"\xff\0\1", "binary")])
def test_a_bad_file_is_refused(tmp_path, capsys, content, message):
    (path := tmp_path / "text").write_bytes(content)
    with pytest.raises(SystemExit):
        numerics.main(["--data", str(path)])
    assert message in capsys.readouterr().err
