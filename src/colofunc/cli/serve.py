"""`colofunc serve`: one engine on all ranks, and HTTP on rank 0."""

import argparse
import contextlib
import importlib.util
import ipaddress
import os
import socket
from typing import Any

import colofunc as cf
from colofunc.cli import options, ranks, source
from colofunc.cli.text import say
from colofunc.runtime import world
from colofunc.runtime.agreement import together

_KEY = "COLOFUNC_API_KEY"


def add_parser(commands: Any) -> None:
    about = "Serve a model over HTTP, to the clients of OpenAI, Megatron and ColossalAI."
    parser = commands.add_parser("serve", help=about, description=about)
    parser.set_defaults(run=_serve)
    source.add_flags(parser)
    add, count = parser.add_argument, options.number(int, 1, 2**31)
    add("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    add("--port", metavar="N", type=options.number(int, 0, 65535), default=8000, help="0 for any (default: 8000)")
    add("--api-key", metavar="KEY", help=f"that clients must send (default: {_KEY}, which other users cannot see)")
    add("--name", help="of the model, for clients (default: as --model has it)")
    add("--max-queue", metavar="N", type=count, default=512, help="sequences, waiting or running (default: 512)")
    add("--max-body", metavar="BYTES", type=count, default=2**21, help=f"of a request (default: {2**21})")
    add("--max-sequences", metavar="N", type=count, default=64, help="that run at once (default: 64)")
    add("--blocks", metavar="N", type=count, help="of 16 tokens, in the cache (default: the engine's)")


def _serve(arguments: argparse.Namespace) -> None:
    if missing := [name for name in ("fastapi", "uvicorn") if not importlib.util.find_spec(name)]:
        raise cf.Error(f"serve needs {' and '.join(missing)}: pip install 'colofunc[serve]'.")
    key = os.environ.get(_KEY) if arguments.api_key is None else arguments.api_key
    if key is not None and not key.strip():
        raise cf.Error(f"The API key is empty. Give one, or leave out both --api-key and {_KEY}.")
    if not arguments.host:
        raise cf.Error("--host is empty. For every address, give 0.0.0.0.")
    model, mesh = source.from_flags(arguments)
    ranks.run(mesh, _run, model, mesh, arguments, key and os.fsencode(key.strip()), source.new_seed(mesh))


def _bound(host: str, port: int) -> socket.socket:
    """It does not listen yet, so clients are refused while the weights load, and a port in use is known before."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        with contextlib.ExitStack() as failing:
            listener = failing.enter_context(socket.socket(family, kind, protocol))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
            failing.pop_all()
    except (OSError, UnicodeError) as error:
        raise cf.Error(f"Cannot listen on {host}, port {port}: {error}. Give another --host or --port.") from error
    return listener


def _run(model: source.Source, mesh: cf.Mesh, arguments: argparse.Namespace, key: bytes | None, seed: int) -> None:
    from colofunc.cli.server.service import Service

    with contextlib.ExitStack() as stack:
        with together(world.bind(mesh).size > 1):
            listener = stack.enter_context(_bound(arguments.host, arguments.port)) if cf.rank() == 0 else None
        engine = model.engine(mesh, blocks=arguments.blocks, max_sequences=arguments.max_sequences, seed=seed)
        engine.generate([[0]], max_tokens=1)  # what cannot run fails now, and not at the first request
        service, should_stop = Service(engine, arguments.max_queue), stack.enter_context(cf.stop_signal())
        if listener is None:
            return service.run(should_stop)

        from colofunc.cli.server import protocol, web

        served = protocol.Served(arguments.name or arguments.model, model, service)
        app = web.application(served, key, arguments.max_body)
        alive = stack.enter_context(web.listening(app, listener, arguments.max_queue))
        host, port = listener.getsockname()[:2]
        if not (key or ipaddress.ip_address(host).is_loopback):
            say(f"Anyone who can reach this host can use the model. To prevent that, set {_KEY}.")
        say(f"Serving {served.name} at http://{f'[{host}]' if ':' in host else host}:{port}")
        service.run(lambda: should_stop() or not alive())
        if not alive():
            raise cf.Error("The HTTP server has failed.")
    say("Stopped.")
