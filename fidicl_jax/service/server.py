"""`serve`: listens, loads the classifier, and stops without dropping a request."""

import ipaddress
import logging
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pydantic import PositiveInt, TypeAdapter

from fidicl_jax.errors import InputError, quote, warn
from fidicl_jax.io.checked import check
from fidicl_jax.io.paths import as_path, is_remote
from fidicl_jax.io.progress import shown
from fidicl_jax.model import runtime
from fidicl_jax.predict.models import Model

log = logging.getLogger(__name__)

_POLL_SECONDS, _REMOTE_POLL_SECONDS = 0.5, 30  # a bucket charges for each look


def serve(
    classifier: str | Path,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    token: str | None = None,
    max_rows: int = 256,
    max_bytes: int = 2**20,
    max_queue: int = 128,
    model: Model | None = None,
    encoder: str | Path | None = None,
    dtype: str | None = None,
    on_ready: Callable[[str], object] | None = None,
    stop: threading.Event | None = None,
    progress: bool = False,
) -> None:
    """Serves a saved classifier over HTTP, as `fidicl serve` does. It needs the extra `serve`.

    It returns after `stop` is set or, on the main thread, after SIGTERM or Ctrl-C. Requests that
    are in flight are answered first.

    Args:
        classifier: its file or folder. It is loaded again whenever it changes.
        host: the address to listen on. The default is reachable from this machine alone.
        port: 0 takes a free one.
        token: a bearer token, which `/predict` and `/metrics` then require.
        max_rows: the most rows in a request.
        max_bytes: the largest body.
        max_queue: the most requests in flight. Further ones get status 503.
        model: where the same weights are, if they have moved.
        encoder: where the same sentence encoder is, if it has moved.
        dtype: the number type in which the models run.
        on_ready: is called with the service's URL once it is warm.
        stop: an event that another thread can set.
        progress: whether to show the warm-up's progress.

    Raises:
        InputError: the classifier cannot be loaded, or the port cannot be used.
    """
    if not all(map(find_spec, ("fastapi", "prometheus_client", "uvicorn"))):
        raise InputError('serving needs the extra serve: pip install "fidicl-jax[serve]"')
    from fidicl_jax.service.app import Limits, make_app
    from fidicl_jax.service.batcher import Batcher
    from fidicl_jax.service.metrics import Metrics
    from fidicl_jax.service.reloading import Reloader

    limits = {"max_rows": max_rows, "max_bytes": max_bytes, "max_queue": max_queue}
    for name, value in limits.items():
        check(TypeAdapter(PositiveInt), value, name)
    if token is not None and not (
        token.isascii() and token.isprintable() and token.strip() == token != ""
    ):
        raise InputError("the token must be ASCII text that is not empty, with no outer spaces")
    path, stop, metrics = as_path(classifier), stop or threading.Event(), Metrics()
    source = Reloader(path, model, encoder, dtype, metrics)
    batcher = Batcher(metrics.batch_rows.observe)
    app = make_app(source, batcher, metrics, Limits(*limits.values()), token)
    with (
        _listening(host, port) as listener,
        runtime.compile_cache(),
        shown(progress),
        batcher.running(),
        _answering(app, listener),
        _until_interrupted(),
    ):
        address, port = listener.getsockname()[:2]
        url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
        if not (token or ipaddress.ip_address(address).is_loopback):
            warn(f"anyone who can reach {url} can use it; set FIDICL_TOKEN to require a token")
        log.info("Listening on %s, and warming up.", url)
        source.load()
        log.info("Ready at %s. Its interface is described at %s/docs.", url, url)
        if on_ready:
            on_ready(url)
        while not stop.wait(_REMOTE_POLL_SECONDS if is_remote(path) else _POLL_SECONDS):
            source.reload_if_changed()


def _listening(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    if not host:  # which a socket would take for every address
        raise InputError("the host is empty; to listen on every address, give 0.0.0.0")
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, OverflowError, TypeError) as error:
        raise InputError(f"cannot listen on port {port} of {quote(host)}: {error}") from None
    # Connections inherit this. Without it, a response's body would wait 40 ms behind its head.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


@contextmanager
def _answering(app: Any, listener: socket.socket) -> Iterator[None]:
    """Runs the server on a thread, which leaves this one to load classifiers and take signals."""
    import uvicorn

    server = uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False, lifespan="off"))
    thread = threading.Thread(target=server.run, args=[[listener]], name="server", daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True  # it stops accepting, and waits for the requests in flight
        thread.join()


@contextmanager
def _until_interrupted() -> Iterator[None]:
    """Ends the block quietly on SIGTERM or Ctrl-C, even in the middle of a warm-up."""
    is_main = threading.current_thread() is threading.main_thread()
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler) if is_main else None
    try:
        with suppress(KeyboardInterrupt):
            yield
        log.info("Stopping, once the requests in flight are answered.")
    finally:
        if is_main:
            signal.signal(signal.SIGTERM, previous or signal.SIG_DFL)
