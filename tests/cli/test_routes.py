"""What each protocol's fields do, against transformers."""

import itertools
import json
import re
from pathlib import Path
from unittest import mock

import openai
import pytest
import served
from served import END, LENGTH, greedy, scores_of, text_of, tokens_after

from colofunc.cli.server import openai as route
from colofunc.inference import sampling

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # by the client, of this whole route

PROMPT = "To be"
TOKENS = [*PROMPT.encode()]


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with served.running(served.save(tmp_path_factory.mktemp("model")), key="sesame") as server:
        yield server.client
        served.until(server.client.is_empty)


@pytest.fixture
def complete(client):
    return lambda **fields: client.openai.completions.create(**{"model": "tiny", "prompt": PROMPT} | fields)


def texts(reply):
    return [choice.text for choice in reply.choices]


def near(values):
    return pytest.approx(values, abs=1e-4)


def test_openai_lists_the_model(client):
    assert [model.id for model in client.openai.models.list()] == ["tiny"] == [client.openai.models.retrieve("tiny").id]
    for wrong in (
        lambda: client.openai.models.retrieve("a/b"),
        lambda: client.openai.completions.create(model="b", prompt="a"),
    ):
        with pytest.raises(openai.NotFoundError, match="only 'tiny'"):
            wrong()


def test_the_pages_examples(client, capsys):
    page = (Path(__file__).parents[2] / "docs/serving.md").read_text()
    (code,), (body,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL), re.findall(r"/api -d '(.*)'", page)
    exec(code.replace(":8000", f":{client.port}").replace('"none"', '"sesame"'), {})
    assert capsys.readouterr().out == greedy(PROMPT, 8)
    assert client.put("/api", content=body).json()["text"][0].startswith(PROMPT)
    assert json.loads(*re.findall(r"```json\n(.*?)```", page, re.DOTALL)).keys() == client.health().keys()


def test_openai_completes_each_form_of_prompt(complete):
    reply = complete(temperature=0)
    assert (texts(reply), reply.choices[0].finish_reason, reply.model) == ([greedy(PROMPT, 16)], "length", "tiny")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (5, 16, 21)
    assert texts(complete(prompt=TOKENS, temperature=0, max_tokens=None, user="me")) == texts(reply)
    for prompts in ([PROMPT, "or"], [TOKENS, [*b"or"]]):
        reply = complete(prompt=prompts, temperature=0, max_tokens=4, n=2, echo=True)
        assert texts(reply) == [PROMPT + greedy(PROMPT, 4)] * 2 + ["or" + greedy("or", 4)] * 2
        assert [choice.index for choice in reply.choices] == [0, 1, 2, 3]
    assert complete(prompt="a" * (LENGTH - 3), logit_bias={END: -100}).usage.completion_tokens == 3


def test_openai_streams_what_it_would_have_answered(complete):
    fields = {"prompt": [PROMPT, "é"], "n": 2, "seed": 1, "temperature": 2, "echo": True, "logprobs": 2, "stop": "ab"}
    *chunks, last = complete(**fields, stream=True, stream_options={"include_usage": True})
    whole = complete(**fields)
    assert last.usage == whole.usage and not last.choices and len({chunk.id for chunk in chunks}) == 1
    for choice in whole.choices:
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert len(parts) > 1 and "".join(part.text for part in parts) == choice.text
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]
        for name in ("tokens", "text_offset"):
            assert [x for part in parts for x in getattr(part.logprobs, name)] == getattr(choice.logprobs, name)


def test_openai_scores_tokens(complete):
    (made,) = tokens_after(PROMPT, 4)
    found = complete(temperature=0, max_tokens=4, logprobs=3, echo=True).choices[0].logprobs
    assert found.tokens == [*PROMPT, *text_of(made)] and found.text_offset == [*range(9)]
    assert found.token_logprobs[0] is found.top_logprobs[0] is None
    assert found.token_logprobs[1:] == near(scores := scores_of(TOKENS + made))
    for top, row, token in zip(found.top_logprobs[1:], served.logprobs_of(TOKENS + made), TOKENS[1:] + made):
        assert top == near({chr(each): row[each].item() for each in (*row.topk(3).indices.tolist(), token)})
    found = complete(temperature=0, max_tokens=4, logprobs=0).choices[0].logprobs
    assert found.token_logprobs == near(scores[4:]) and found.text_offset == [5, 6, 7, 8]
    assert complete(max_tokens=0, echo=True, logprobs=0).choices[0].logprobs.token_logprobs[1:] == near(scores[:4])


def test_openai_sampling_fields(complete):
    plain = greedy(PROMPT, 16)
    drawn = [texts(complete(seed=seed)) for seed in (1, 1, 2, None, None)]
    assert drawn[0] == drawn[1] and len({text for (text,) in drawn}) == 4
    assert texts(complete(top_p=1e-6)) == texts(complete(extra_body={"top_k": 1})) == [plain]
    assert texts(complete(logit_bias={"65": 100}, max_tokens=3)) == ["AAA"]
    assert [(x.text, x.finish_reason) for x in complete(logit_bias={END: 100}).choices] == [("", "stop")]
    (stopped,) = complete(temperature=0, stop=["never", plain[6:8]]).choices
    assert (stopped.text, stopped.finish_reason) == (plain[: plain.index(plain[6:8])], "stop")
    assert len(set(plain)) < 16
    for penalty in ("presence_penalty", "frequency_penalty"):
        assert len(set(*texts(complete(temperature=0, **{penalty: 50})))) == 16
    assert texts(complete(max_tokens=5, extra_body={"beam_width": 3})) == [greedy(PROMPT, 5, num_beams=3)]


def test_openai_best_of(complete):
    drawn = complete(n=4, seed=3, logprobs=0, max_tokens=5).choices
    drawn.sort(key=lambda each: -sum(each.logprobs.token_logprobs) / len(each.logprobs.tokens))
    assert texts(complete(n=2, best_of=4, seed=3, max_tokens=5)) == [each.text for each in drawn[:2]]


@pytest.fixture
def api(client):
    return lambda **fields: client.put("/api", json={"prompts": [PROMPT]} | fields).raise_for_status().json()


def test_megatron_gives_whole_sequences(api):
    reply = api(prompts=[PROMPT, "or"], top_k=1, no_log=True)
    whole = [prompt + greedy(prompt, 64) for prompt in (PROMPT, "or")]
    assert reply == {"text": whole, "segments": [[*text] for text in whole], "logprobs": None}
    (made,) = tokens_after(PROMPT, 3)
    assert api(top_k=1, tokens_to_generate=3, logprobs=True)["logprobs"] == [near(scores_of(TOKENS + made))]
    assert api(tokens_to_generate=0, logprobs=True, add_BOS=True)["logprobs"] == [near(scores_of([END, *TOKENS]))]
    assert api(prompts=[""], add_BOS=True, top_k=1, tokens_to_generate=3)["text"] == [
        "<|endoftext|>" + greedy([END], 3)
    ]
    assert api(top_k=1, stop_token=made[1])["text"] == [PROMPT + text_of(made[: made.index(made[1]) + 1])]


def test_megatron_sampling_fields(api):
    fields = {"prompts": [PROMPT] * 2, "random_seed": 5, "tokens_to_generate": 8}
    first, second = api(**fields)["text"]
    assert api(**fields, top_p=0.0, top_k=0)["text"] == [first, second] and first != second
    decayed = api(**fields, top_p=1.0, top_p_decay=1e-9)["text"][0]
    assert decayed == first[:6] + greedy(first[:6], 7) != first
    assert api(**fields, top_p=1.0, top_p_decay=1e-9, top_p_bound=1.0)["text"][0] == first


def test_megatron_stops_at_ends_of_lines(api, monkeypatch):
    script, read = itertools.cycle(b"a\nb\n\nc"), sampling.read
    monkeypatch.setattr(sampling, "read", lambda *args: read(*args)._replace(token=next(script)))
    assert api(stop_on_double_eol=True)["text"] == [PROMPT + "a\nb\n\n"]
    assert api(stop_on_eol=True)["text"] == [PROMPT + "ca\n"]


def test_megatron_beams(api):
    reply = api(beam_width=3, tokens_to_generate=5, length_penalty=2.0)
    beams = tokens_after(PROMPT, 5, num_beams=3, num_return_sequences=3, length_penalty=2.0)
    assert reply.keys() == {"text", "segments", "scores"} and reply["text"] == [PROMPT + text_of(x) for x in beams]
    assert reply["scores"] == near([sum(scores_of(TOKENS + beam)[4:]) / 25 for beam in beams])


def test_colossalai(client):
    for fields in ({"top_k": 1, "top_p": None}, {"top_p": 1e-6}, {"temperature": 1e-6}):
        reply = client.post("/generation", json={"prompt": PROMPT, "max_tokens": 7} | fields)
        assert reply.json() == {"text": PROMPT + greedy(PROMPT, 7)}


NAN, HUGE = float("nan"), 10**400
LONG = ["a" * LENGTH, "a" * 20000, ["a"] * 33, ["a"] * 129]
ODD = {
    "/v1/completions": {
        "prompt": [
            None,
            "",
            [],
            [[]],
            3,
            {},
            "\ud800",
            [257],
            [-1],
            [True],
            [1.5],
            [1, "a"],
            ["a", 1],
            [HUGE],
            [[[1]]],
            *LONG,
        ],
        "max_tokens": [-1, LENGTH, HUGE, 1.5, "3", True],
        "temperature": [-1, NAN, float("inf"), HUGE, "hot"],
        "top_p": [1.5, -0.1],
        "top_k": [-2, HUGE],
        "n": [0, 33, HUGE],
        "best_of": [0, 33],
        "seed": [2**64, 0.5],
        "stop": ["", [""], [1], 1, {"a": 1}, ["a"] * 65],
        "logprobs": [-1, 21, True],
        "logit_bias": [{"257": 1}, {"a": 1}, {"1": NAN}, {"1": "a"}, {"9" * 5000: 1}, {"\ud800": 1}, [1]],
        "presence_penalty": [NAN, 1e30],
        "stream": ["yes"],
        "stream_options": [{"include_usage": True}, {"a": 1}],
        "suffix": ["a"],
        "model": [3],
        "beam_width": [0, 33],
        "length_penalty": [2],
        "max_token": [3],
    },
    "/api": {
        "prompts": [None, [], "a", [""], [[1]], ["\udfff"], ["a"] * 129, ["a" * 200]],
        "tokens_to_generate": [-1, 0, LENGTH],
        "top_p": [2],
        "top_p_decay": [0.5],
        "top_p_bound": [0.5, -1],
        "random_seed": [-2, HUGE],
        "stop_token": [257, -1],
        "beam_width": [0, 33],
        "add_BOS": [1],
        "prevent_newline_after_colon": [True],
        "max_len": [3],
    },
    "/generation": {"prompt": [None, "", ["a"], "\ud800", "a" * 200], "max_tokens": [0, 200], "top_p": [NAN, 2]},
}


@pytest.mark.parametrize("path", ODD)
def test_a_bad_field_is_named(client, path):
    method, good = ("PUT", {"prompts": ["a"]}) if path == "/api" else ("POST", {"prompt": "a"})
    for name, value in ((name, value) for name, values in ODD[path].items() for value in values):
        reply = client.request(method, path, content=json.dumps(good | {name: value}))
        assert reply.status_code == 400, (name, value)
        found = reply.json()[{"/api": "message", "/generation": "detail"}.get(path, "error")]
        assert found.startswith(name) if isinstance(found, str) else found["param"] == name in found["message"], found
        assert len(reply.content) < 1000


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b"\xff", b"[" * 60000, b'{"n": %b}' % (b"9" * 5000), b'{"\\ud800": 1}']
    + [b'{"prompt": "a", "%b": %b}' % (name, b"[" * 900 + b"]" * 900) for name in (b"prompt", b"stop", b"n")],
    ids=lambda body: str(body[:24]),
)
def test_a_bad_body(client, body):
    assert client.post("/v1/completions", content=body).status_code == 400


def test_extreme_values_are_served(client):
    for fields in ({"temperature": 5e-324}, {"temperature": 1e6, "top_p": 0}, {"stop": "\ud800"}, {"top_k": 2**31}):
        body = json.dumps({"prompt": "\0\U0010ffff", "seed": -(2**63), "logprobs": 20, "max_tokens": 2} | fields)
        assert (
            len(client.post("/v1/completions", content=body).json()["choices"][0]["logprobs"]["top_logprobs"][0]) >= 20
        )


def test_a_reply_lists_only_so_much(complete, monkeypatch):
    monkeypatch.setattr(route, "_MOST_LISTED", 36)
    assert complete(echo=True, n=2, logprobs=2, max_tokens=1.0).usage.completion_tokens == 2
    with pytest.raises(openai.BadRequestError, match="logprobs: this asks for 42"):
        complete(echo=True, n=2, logprobs=2, max_tokens=2)


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_is_listed_once_for_all_its_choices(complete, stream):
    with mock.patch.object(route, "_named", side_effect=route._named) as named:
        reply = complete(echo=True, n=3, logprobs=2, max_tokens=1, stream=stream)
        choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
    assert [x.logprobs.tokens[:-1] for x in choices] == [[*PROMPT]] * 3 and named.call_count == 4 + 3


def test_a_large_body_gets_413(client):
    for content in (b" " * 70000, (b" " * 1000 for _ in range(70))):
        assert client.post("/v1/completions", content=content).status_code == 413


def test_the_key(client):
    routes = [("GET", "/v1/models"), ("GET", "/v1/models/tiny"), ("PUT", "/api"), ("POST", "/generation")]
    for header, (method, path) in itertools.product(("", "Bearer sesam", "Basic sesame", b"Bearer \xff"), routes):
        assert client.request(method, path, headers={"Authorization": header}).status_code == 401
    with pytest.raises(openai.AuthenticationError):
        client.openai.with_options(api_key="other").completions.create(model="tiny", prompt="a")
    assert client.get("/health", headers={"Authorization": ""}).json()["status"] == "ok"
    assert [client.get(path).status_code for path in ("/api", "/docs")] == [405, 404]
