"""Handle SIGTERM, which Prefect raises in whatever line is running, where it can be lost or become another error."""

import asyncio
import os
import signal
import socket
import threading
from collections.abc import Coroutine, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

from prefect.exceptions import TerminationSignal

T = TypeVar("T")

_tasks: list[asyncio.Task[Any]] = []
_listening = ExitStack()
_masks = threading.local()  # each thread's blocked signals, while it forks


def cancel_behind(error: BaseException | None) -> BaseException | None:
    """Return the cancel or signal that caused an error, if any. Prefect may raise another error in its place."""
    if (this := asyncio.current_task()) and this.cancelling():
        return asyncio.CancelledError()
    return signal_behind(error)


def signal_behind(error: BaseException | None) -> BaseException | None:
    """Return the SIGTERM or Ctrl-C that an error is, or that was being handled when it was raised."""
    while error and not isinstance(error, TerminationSignal | KeyboardInterrupt):
        error = error.__context__
    return error


@contextmanager
def sigterm_cancels_this_task() -> Iterator[None]:
    """Cancel the current task on SIGTERM, even if asyncio drops Prefect's exception or nobody awaits it."""
    this = asyncio.current_task()
    if not this or threading.current_thread() is not threading.main_thread():
        yield
        return
    if not _tasks:
        _listening.enter_context(_listen())
    _tasks.append(this)
    try:
        yield
    finally:
        _tasks.remove(this)
        if not _tasks:
            _listening.close()


@contextmanager
def _listen() -> Iterator[None]:
    """Read signals from Python's wakeup socket. The handler must stay Prefect's, which checks that."""
    loop = asyncio.get_running_loop()
    reader, writer = socket.socketpair()
    with reader, writer:
        writer.setblocking(False)
        if (other := signal.set_wakeup_fd(writer.fileno())) != -1:  # the program listens for itself
            signal.set_wakeup_fd(other)
        loop.add_reader(reader, _on_signal, reader)
        try:
            yield
        finally:
            signal.set_wakeup_fd(other)
            loop.remove_reader(reader)


def _before_fork() -> None:
    _masks.before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _masks.before)


def _in_child() -> None:
    """Keep a forked child's SIGTERM to itself. `multiprocessing.Pool` ends its workers with one."""
    if _tasks:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    _after_fork()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)


def _on_signal(reader: socket.socket) -> None:
    if signal.SIGTERM in reader.recv(4096):
        for task in _tasks:
            if not task.cancelling():
                task.cancel()


async def uninterrupted(work: Coroutine[Any, Any, T]) -> T:
    """Finish the work however often the caller is cancelled: a shutdown cancels each task more than once."""
    task = asyncio.create_task(work)
    cancelled = None
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError as error:
            cancelled = error
    if cancelled:
        raise cancelled
    return task.result()
