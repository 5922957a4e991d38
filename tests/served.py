"""A tiny GPT-2 whose tokens are bytes, transformers' answers for it, and a server in this process."""

import contextlib
import functools
import json
import socket
import threading
import time
from types import SimpleNamespace

import httpx
import openai
import tokenizers
import torch
import transformers

from colofunc.cli import _parse, serve, source
from colofunc.cli.server import protocol, web
from colofunc.cli.server.service import Service

END, LENGTH = 256, 96


def save_tokenizer(folder, start=False):
    """Token `n` is the byte `n`. With `start`, it puts its one special token before each text, as Llama's does."""
    shown = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in shown]
    spelled = {chr(byte): byte for byte in shown} | {chr(256 + index): byte for index, byte in enumerate(hidden)}
    made = tokenizers.Tokenizer(tokenizers.models.BPE(spelled, []))
    made.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.decoder = tokenizers.decoders.ByteLevel()
    made.add_special_tokens(["<|endoftext|>"])
    if start:
        made.post_processor = tokenizers.processors.TemplateProcessing(
            "<|endoftext|> $A", None, [("<|endoftext|>", END)]
        )
    made.save(str(folder / "tokenizer.json"))


@functools.cache
def tiny(kind="gpt2"):
    """Its weights are large, so that tokens vary. It mostly makes ASCII."""
    common = {"vocab_size": 257, "bos_token_id": END, "eos_token_id": END, "initializer_range": 0.4}
    common |= {"num_hidden_layers": 2, "num_attention_heads": 2, "hidden_size": 16, "max_position_embeddings": LENGTH}
    more = {"intermediate_size": 12, "num_key_value_heads": 2} | ({"num_local_experts": 4} if kind == "mixtral" else {})
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(kind, **common | ({} if kind == "gpt2" else more))
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
        model.get_output_embeddings().weight[128:] *= 0.1
        for name, leaf in model.named_parameters():
            leaf += 0.1 * torch.randn_like(leaf) * name.endswith("bias")
    return model


def save(folder, kind="gpt2"):
    tiny(kind).save_pretrained(folder)
    save_tokenizer(folder, start=kind != "gpt2")
    return folder


def tokens_after(prompt, count, kind="gpt2", **options):
    tokens = torch.tensor([[*prompt.encode()] if isinstance(prompt, str) else prompt])
    options |= {"attention_mask": torch.ones_like(tokens), "pad_token_id": END, "do_sample": False}
    return tiny(kind).generate(tokens, max_new_tokens=count, **options)[:, tokens.shape[1] :].tolist()


def text_of(tokens):
    return bytes(token for token in tokens if token != END).decode(errors="replace")


def greedy(prompt, count, **options):
    return text_of(tokens_after(prompt, count, **options)[0])


@torch.no_grad()
def logprobs_of(tokens):
    """`[place, vocabulary]`, for each token after the first."""
    return tiny()(torch.tensor([tokens])).logits[0, :-1].log_softmax(-1)


def scores_of(tokens):
    return logprobs_of(tokens)[range(len(tokens) - 1), tokens[1:]].tolist()


def until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return found


class Client(httpx.Client):
    def __init__(self, port, key=None):
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        super().__init__(
            base_url=f"http://127.0.0.1:{port}", headers=headers, timeout=60, trust_env=False, verify=False
        )
        self.port, self._key = port, key

    @functools.cached_property
    def openai(self):
        own = openai.DefaultHttpxClient(trust_env=False, verify=False)
        return openai.OpenAI(
            base_url=f"{self.base_url}/v1", api_key=self._key or "none", max_retries=0, http_client=own
        )

    def health(self):
        return self.get("/health").json()

    def is_empty(self):
        found = self.health()
        return found["free_blocks"] == found["blocks"] and not (found["queued"] or found["running"] or found["waiting"])

    def unread(self, path="/v1/completions", **fields):
        """A connection that has sent a request."""
        connection, body = socket.socket(), json.dumps(fields).encode()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        connection.connect(("127.0.0.1", self.port))
        start = f"{'PUT' if path == '/api' else 'POST'} {path} HTTP/1.1\r\nHost: here\r\nContent-Length: {len(body)}"
        connection.sendall(f"{start}\r\n\r\n".encode() + body)
        return connection


@contextlib.contextmanager
def running(folder, key=None, queue=32, blocks=24):
    """The engine steps only while `.gate` is set."""
    model, mesh = source.from_flags(_parse(["serve", "--model", str(folder)]))
    engine, gate, stop = model.engine(mesh, blocks=blocks), threading.Event(), threading.Event()
    step, service = engine.step, Service(engine, queue)
    engine.step = lambda: step() if gate.wait(0.01) else []
    gate.set()
    app = web.application(protocol.Served("tiny", model, service), key and key.encode(), 1 << 16)
    with serve._bound("127.0.0.1", 0) as listener, web.listening(app, listener, queue):
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        (thread := threading.Thread(target=service.run, args=(stop.is_set,))).start()
        try:
            with Client(listener.getsockname()[1], key) as client:
                yield SimpleNamespace(client=client, engine=engine, service=service, gate=gate, stop=stop)
        finally:
            stop.set()
            gate.set()
            thread.join()
