"""The server under clients that are many, slow or gone, and as ranks that start, idle, fail and stop."""

import contextlib
import functools
import importlib.util
import os
import random
import signal
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
import served
from served import END, greedy, until

import colofunc as cf
from colofunc.cli import _parse, main, serve, source
from colofunc.cli.server import service, web
from colofunc.inference import attention, sampling
from colofunc.runtime import stopping

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # by the client, of this whole route

LONG = {"prompt": "a", "max_tokens": 90, "logit_bias": {END: -100}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return served.save(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def shared(folder):
    with served.running(folder) as server:
        yield server


@pytest.fixture
def server(shared):
    yield shared
    shared.gate.set()
    until(shared.client.is_empty)


@pytest.mark.parametrize("fields", [LONG, LONG | {"stream": True}, {"path": "/api", "prompts": ["a"], "beam_width": 2}])
def test_a_client_that_leaves_frees_its_blocks(server, fields, monkeypatch):
    def once(step=server.engine.step):
        found = step()
        if server.engine.busy:
            server.gate.clear()
        return found

    monkeypatch.setattr(server.engine, "step", once)
    with server.client.unread(**fields):
        until(lambda: server.client.health()["free_blocks"] < 24)
    until(server.client.is_empty)  # with the engine at a stand, so not by running to the end


def test_a_full_queue_gives_429(server):
    server.gate.clear()
    with server.client.unread(prompt=["a"] * 31):
        until(lambda: server.client.health()["queued"] == 31)
        with pytest.raises(openai.RateLimitError, match="31 of its 32") as refused:
            server.client.openai.completions.create(model="tiny", prompt="a", n=2, stream=True)
        assert refused.value.response.headers["retry-after"] == "1"
        assert server.client.put("/api", json={"prompts": ["a", "b"]}).status_code == 429


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_never_reads_stalls_nobody_and_is_dropped(server, stream, monkeypatch):
    fields = LONG | {"max_tokens": 30, "n": 12, "logprobs": 20, "stream": stream}
    before = server.client.health()["generated"]
    with server.client.unread(**fields):
        until(lambda: server.client.health()["generated"] == before + 360)
        found = server.client.health()
        assert (found["queued"], found["free_blocks"]) == (12, 24)
        reply = server.client.post("/generation", json={"prompt": "b", "max_tokens": 2, "top_k": 1})
        assert reply.json()["text"] == "b" + greedy("b", 2)
    until(server.client.is_empty)
    server.gate.clear()
    with server.client.unread(**fields):
        until(lambda: server.client.health()["queued"])
        monkeypatch.setattr(web, "CLIENT_SECONDS", 0.1)  # only now, so that a slow host fails nothing above
        server.gate.set()
        until(server.client.is_empty)


def test_a_body_that_never_comes_gets_408(server, monkeypatch):
    monkeypatch.setattr(web, "CLIENT_SECONDS", 0.1)
    with socket.create_connection(("127.0.0.1", server.client.port), 30) as connection:
        connection.sendall(b"PUT /api HTTP/1.1\r\nHost: here\r\nContent-Length: 9\r\n\r\n{")
        assert connection.recv(12) == b"HTTP/1.1 408"


@pytest.mark.parametrize("stream", [False, True])
def test_logits_that_are_nan_fail_one_request(server, stream, monkeypatch):
    monkeypatch.setattr(sampling, "read", lambda *_: sampling.Pick(0, float("nan"), {}))
    with pytest.raises(openai.APIError, match="NaN"):
        list(server.client.openai.completions.create(model="tiny", prompt="a", n=2, stream=stream))


@pytest.mark.parametrize("stream", [False, True])
def test_a_step_that_fails_costs_only_the_running_requests(server, stream, monkeypatch, capsys):
    def write(*args, real=attention.write_paged):
        monkeypatch.setattr(attention, "write_paged", real)
        raise MemoryError("no room")

    def doomed():
        with pytest.raises(openai.APIError, match="failed with this request in its batch"):
            list(server.client.openai.completions.create(model="tiny", prompt="a", n=24, stream=stream))

    assert server.client.post("/generation", json={"prompt": "a", "max_tokens": 1}).is_success
    server.gate.clear()
    monkeypatch.setattr(attention, "write_paged", write)
    with ThreadPoolExecutor() as pool:
        first = pool.submit(doomed)  # takes every block, so the second waits
        until(lambda: server.client.health()["waiting"] == 1)
        second = pool.submit(server.client.post, "/generation", json={"prompt": "b", "max_tokens": 2, "top_k": 1})
        until(lambda: server.client.health()["waiting"] == 2)
        server.gate.set()
        assert first.result() is None and second.result().json() == {"text": "b" + greedy("b", 2)}
    assert "no room" in capsys.readouterr().err


def test_500_requests_from_16_clients_leave_every_block_free(server):
    prompts = ["a", "To be", "or not to be, that is the question"]
    expected = {prompt: prompt + greedy(prompt, 3) for prompt in prompts}

    def ask(number):
        choose = random.Random(number).choice
        kind, prompt = choose(["good", "good", "bad", "gone", "half"]), choose(prompts)
        if kind == "gone":
            with server.client.unread(**LONG, stream=choose([False, True])):
                time.sleep(choose([0, 0.01]))
        elif kind == "half":
            with server.client.stream("POST", "/v1/completions", json=LONG | {"stream": True, "n": 2}) as reply:
                assert next(reply.iter_lines()).startswith("data: {") or reply.status_code == 429
        else:
            fields = {"prompt": prompt, "max_tokens": 3 if kind == "good" else 1000, "top_k": 1}
            while (reply := server.client.post("/generation", json=fields)).status_code == 429:
                time.sleep(0.01)
            assert reply.json() == {"text": expected[prompt]} if kind == "good" else reply.status_code == 400

    with ThreadPoolExecutor(16) as clients:
        list(clients.map(ask, range(500)))
    until(server.client.is_empty)
    until(lambda: not (server.service._by_request or server.service._orders or server.engine.busy))


@pytest.mark.parametrize("finishes", [True, False])
def test_a_stop_gives_requests_some_time(folder, finishes, monkeypatch):
    monkeypatch.setattr(service, "_DRAIN_SECONDS", 60 if finishes else 0)
    with served.running(folder) as server, ThreadPoolExecutor() as pool:
        server.gate.clear()
        reply = pool.submit(server.client.post, "/generation", json={"prompt": "a", "max_tokens": 2})
        until(lambda: server.client.health()["waiting"])
        server.stop.set()
        until(lambda: server.client.get("/health").status_code == 503)
        assert server.client.post("/generation", json={"prompt": "a"}).status_code == 503
        if finishes:
            server.gate.set()
        assert reply.result().status_code == (200 if finishes else 503)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def once_up(port, talk, key=None):
    def is_up():
        with contextlib.suppress(httpx.ConnectError):
            return client.health()

    with served.Client(port, key) as client:
        until(is_up, 120)
        return talk(client)


@contextlib.contextmanager
def signalling(number):
    """Gives a function that sends this process the signal. Too early or too late for a server, it does nothing."""
    lock, allowed = threading.Lock(), True

    def send():
        with lock:
            if allowed:
                signal.pthread_kill(threading.main_thread().ident, number)

    with stopping.handling({number: lambda *_: None}):
        try:
            yield send
        finally:
            with lock:
                allowed = False


def test_the_command_on_two_ranks_serves_idles_and_stops(folder, monkeypatch):
    def talk(client):
        try:
            time.sleep(4)  # longer than the timeout
            ask = functools.partial(client.openai.completions.create, model="m", prompt="To be", temperature=0)
            found = ask().choices[0].text, "".join(chunk.choices[0].text for chunk in ask(stream=True))
            client.unread(**LONG).close()
            until(client.is_empty)
            return *found, client.get("/v1/models", headers={"Authorization": ""}).status_code
        finally:
            terminate()

    def impatient(self, should_stop, run=service.Service.run):
        """The timeout is short only until the first request, since a busy host is slow to start ranks and to trace."""

        def allow(seconds):
            os.environ["COLOFUNC_TIMEOUT"] = seconds
            self._group.set_timeout(cf.runtime.world.timeout())

        submit, self.engine.submit = self.engine.submit, lambda *item: allow("120") or submit(*item)
        cf.runtime.world.from_all(None)
        allow("3")
        run(self, should_stop)

    def work(*args, run=serve._run, log=folder / "log"):
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
        service.Service.run = impatient
        run(*args)

    monkeypatch.setattr(serve, "_run", work)
    monkeypatch.setenv("COLOFUNC_API_KEY", "sesame")
    with signalling(signal.SIGTERM) as terminate, ThreadPoolExecutor() as pool:
        found = pool.submit(once_up, port := free_port(), talk, "sesame")
        assert main(["serve", "--model", str(folder), "--mesh", "tp=2", "--port", str(port), "--name", "m"]) == 0
    assert found.result() == (greedy("To be", 16), greedy("To be", 16), 401)
    assert (folder / "log").read_text() == ""


def test_an_idle_server_sleeps(server):
    began = time.process_time()
    time.sleep(0.5)
    assert time.process_time() - began < 0.1


def test_a_rank_that_fails_ends_the_server_and_its_clients_hear(folder):
    """As under torchrun, where no launcher ends rank 0 at once."""
    arguments = _parse(["serve", "--model", str(folder), "--mesh", "pp=2", "--port", str(port := free_port())])
    model, mesh = source.from_flags(arguments)

    def work():
        if cf.rank():  # it goes on hearing of the first request
            service.Service._turn = lambda self, stop: self._from_rank_0(None) is None
        try:
            serve._run(model, mesh, arguments, None, 0)
        except RuntimeError:
            return "failed"
        cf.runtime.world.stop()

    with ThreadPoolExecutor() as pool:
        reply = pool.submit(once_up, port, lambda client: client.post("/generation", json={"prompt": "a"}))
        assert cf.launch(work, 2) == ["failed", None]
    assert reply.result().status_code == 503


def test_ctrl_c_stops_one_process(folder, capsys):
    with signalling(signal.SIGINT) as interrupt, ThreadPoolExecutor() as pool:
        pool.submit(once_up, port := free_port(), lambda _: interrupt())
        assert main(["serve", "--model", str(folder), "--port", str(port)]) == 0
    assert capsys.readouterr().out == f"Serving {folder} at http://127.0.0.1:{port}\nStopped.\n"


def test_mistakes(folder, capsys, monkeypatch):
    def refused(*words):
        assert main(["serve", "--model", str(folder), *words]) == 2
        return capsys.readouterr().err

    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Give another --host or --port" in refused("--port", str(taken.getsockname()[1]))
    assert "key is empty" in refused("--api-key", " ") and "--max-queue: expected" in refused("--max-queue", "0")
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert not importlib.util.find_spec("uvicorn") and "needs uvicorn: pip install 'colofunc[serve]'" in refused()
