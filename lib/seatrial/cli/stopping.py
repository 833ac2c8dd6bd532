"""Let a person stop `run` or `bisect` without cutting its cleanup short."""

import asyncio
import os
import signal
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")

CLEANUP_SECONDS = 60


def run_until_stopped(work: Callable[[], Awaitable[T]]) -> T | None:
    """Return the work's result, or None if Ctrl-C, SIGTERM or a closed terminal stopped it.

    A second Ctrl-C would break into the deletes and results, so it is obeyed only after a minute.
    """
    from prefect.exceptions import TerminationSignal

    first_signal: float | None = None

    async def main() -> T:
        task, loop = asyncio.current_task(), asyncio.get_running_loop()
        assert task

        def stop(*_: object) -> None:
            nonlocal first_signal
            if first_signal is None and not task.done():
                first_signal = time.monotonic()
                loop.call_soon_threadsafe(task.cancel)
            elif first_signal is None or time.monotonic() - first_signal > CLEANUP_SECONDS:
                raise KeyboardInterrupt
            else:
                with suppress(OSError):
                    os.write(
                        2, b"Still deleting workloads and recording results; this takes up to a minute.\n"
                    )

        for number in (signal.SIGINT, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, stop)
        return await work()

    try:
        return asyncio.run(main())
    except (KeyboardInterrupt, SystemExit, asyncio.CancelledError, TerminationSignal):
        return None
