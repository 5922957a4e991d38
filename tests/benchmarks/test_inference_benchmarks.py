import pytest
import served

import colofunc as cf
from benchmarks import inference, serving


def test_the_race_times_equal_tokens_only(monkeypatch, capsys):
    requests = inference.draw(128, 9, range(1, 4), range(1, 4))
    seconds = inference.race(served.tiny(), requests, 1)
    assert list(seconds) == ["colofunc", "transformers, batches of 9", "transformers, batches of 8"]
    assert sorted(map(len, seconds.values())) == [1, 2, 2]
    inference.report(requests, dict(zip(seconds, ([4, 1], [7], [6, 2]))))
    assert "colofunc: 2.00, and 1.50 in the first run" in capsys.readouterr().out
    monkeypatch.setattr(inference, "ours", lambda *_: [])
    with pytest.raises(cf.Error, match="other tokens"):
        inference.race(served.tiny(), requests[:1], 0)


def test_the_load_has_every_kind_of_request(tmp_path):
    with served.running(served.save(tmp_path)) as server:
        counts, health = serving.load(server.client, range(40), 4)
    good = {f"{kind} 200" for kind in serving.KINDS[:4]}
    assert counts.keys() == good | {"bad 400", "oversized 413", "left early", "left a stream"}
    assert health["free_blocks"] == health["blocks"]
