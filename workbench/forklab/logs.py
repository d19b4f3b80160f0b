"""Log level, destination and user callbacks, on the standard logger named `forklab`.

A module logs through `logs.logger(__name__)`. A worker process calls `forward`, and its parent `receive`.
"""

from __future__ import annotations

import atexit
import logging
import queue
import sys
import threading
import warnings
from collections.abc import Callable

from forklab import env
from forklab.errors import ForklabError, ForklabWarning

LEVELS = {
    "info": logging.INFO,
    "warn": logging.WARNING,
    "error": logging.ERROR,
    "fatal": logging.CRITICAL,
    "off": logging.CRITICAL + 1,
}
QUEUE_LENGTH = 8192

Callback = Callable[[object, str, str], object]  # (handle, severity, message)
Message = tuple[str, int, str]  # (logger, level, text): plain data, so that it crosses processes

_root = logging.getLogger("forklab")


def logger(module: str) -> logging.Logger:
    """The logger of a module. A plugin's goes under `forklab` too, so the same settings govern it."""
    return _root.getChild(module.removeprefix("forklab."))


def warn(message: str) -> None:
    """Log a warning, and show it even when logging is off."""
    _root.warning("%s", message)
    warnings.warn(message, ForklabWarning, stacklevel=2)


def _number(level: str) -> int:
    if not isinstance(level, str) or level.lower() not in LEVELS:
        raise ForklabError(f"unknown log level {level!r}; the levels are {', '.join(LEVELS)}")
    return LEVELS[level.lower()]


def _severity(number: int) -> str:
    return next((name for name, threshold in LEVELS.items() if number <= threshold), "off")


def get_log_level() -> str:
    """One of info, warn, error, fatal and off."""
    return _severity(_root.getEffectiveLevel())


def set_log_level(level: str) -> None:
    """Override `FORKLAB_LOG_LEVEL`."""
    _root.setLevel(_number(level))


class _Subscription(logging.Handler):
    """One (callback, handle) pair. `delivering` is held around each call, so removal can wait one out."""

    def __init__(self, callback: Callback, handle: object) -> None:
        super().__init__()
        self.callback = callback
        self.user_handle = handle
        self.synchronous = False
        self.removed = False
        self.delivering = threading.RLock()

    def handle(self, record: logging.LogRecord) -> bool:
        # What a callback logs is not sent to callbacks: it would loop, or wait on its own queue.
        if not getattr(_inside, "callback", False):
            if self.synchronous:
                self.deliver(record)
            else:
                _pending.put((self, record))
        return True

    def deliver(self, record: logging.LogRecord) -> None:
        with self.delivering:
            if self.removed:
                return
            _inside.callback = True
            try:
                self.callback(self.user_handle, _severity(record.levelno), record.getMessage())
            except Exception:
                self.handleError(record)
            finally:
                _inside.callback = False


_inside = threading.local()
_pending: queue.Queue[tuple[_Subscription, logging.LogRecord]] = queue.Queue(QUEUE_LENGTH)
_subscriptions: dict[tuple[Callback, int], _Subscription] = {}
_registering = threading.Lock()


def _deliver_pending() -> None:
    while True:
        subscription, record = _pending.get()
        subscription.deliver(record)
        del subscription  # a removed handle must not live on in this frame
        _pending.task_done()


_courier = threading.Thread(target=_deliver_pending, name="forklab-log", daemon=True)


def set_log_callback(
    callback: Callback, level: str = "info", *, handle: object = None, synchronous: bool = False
) -> None:
    """Add or update `callback(handle, severity, message)`. Level "off" removes it: no call follows."""
    if not callable(callback):
        raise ForklabError(f"a log callback must be callable, not {callback!r}")
    number = _number(level)
    key = (callback, id(handle))
    with _registering:
        subscription = _subscriptions.pop(key, None) or _Subscription(callback, handle)
        if number != LEVELS["off"]:
            _subscriptions[key] = subscription
            subscription.setLevel(number)
            subscription.synchronous = synchronous
            if not synchronous and not _courier.is_alive():
                _courier.start()
                atexit.register(flush)
            _root.addHandler(subscription)
            return
    subscription.removed = True
    _root.removeHandler(subscription)
    with subscription.delivering:
        pass


def flush() -> None:
    """Wait until every queued message has reached its callback."""
    _pending.join()


class _Forwarder(logging.Handler):
    def __init__(self, send: Callable[[Message], object]) -> None:
        super().__init__()
        self.send = send

    def emit(self, record: logging.LogRecord) -> None:
        self.send((record.name, record.levelno, self.format(record)))


def forward(send: Callable[[Message], object], level: str = "info") -> None:
    """In a worker: hand every message to `send` in place of writing it."""
    _root.handlers = [_Forwarder(send)]
    _root.propagate = False
    set_log_level(level)


def receive(message: Message) -> None:
    """In a worker's parent: log what the worker forwarded, under this process's level."""
    name, level, text = message
    logging.getLogger(name).log(level, "worker: %s", text)


class _Destination(logging.Handler):
    """Appends to `FORKLAB_LOG_FILE`, else writes to whatever `sys.stderr` is now."""

    def emit(self, record: logging.LogRecord) -> None:
        path = env.log_file()
        if path is None:
            print(self.format(record), file=sys.stderr)
            return
        try:
            with path.open("a", encoding="utf-8") as file:
                print(self.format(record), file=file)
        except OSError as error:
            print(f"{self.format(record)} (not written to FORKLAB_LOG_FILE: {error})", file=sys.stderr)


def _start() -> None:
    destination = _Destination()
    destination.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    _root.addHandler(destination)
    set_log_level("off")
    try:
        set_log_level(env.log_level())
    except ForklabError as error:  # raising would make the package unimportable
        warn(f"FORKLAB_LOG_LEVEL: {error}")


_start()
