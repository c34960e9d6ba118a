"""Spreads a CPU-bound function over forks of this process, which inherit its arguments without copying."""

import gc
import os
import pickle
import signal
import threading
import time
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from itertools import chain
from typing import IO, NoReturn
lazy import fcntl

from caselock.processes import launcher

#: Less remaining work than this does not repay the page faults that follow a fork.
MIN_PARALLEL_SECONDS = 0.15
MAX_PROCESSES = 8
#: A child can work ahead of the parent by this much output.
_PIPE_BYTES = 1 << 20


def map_in_parallel[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item]
) -> Generator[Result]:
    """`map(function, items)`, for a `function` whose side effects may be lost and whose results pickle.

    The items should cost about the same. An item for which a child fails is repeated in this process, so
    exceptions are raised as `map` would raise them.
    """
    for index, item in enumerate(items):
        start_time = time.thread_time()
        result = function(item)
        remaining_seconds = (time.thread_time() - start_time) * (len(items) - index - 1)
        yield result
        # The first call includes lazy imports.
        if index and remaining_seconds > MIN_PARALLEL_SECONDS:
            yield from _map_in_forks(function, items[index + 1 :])
            return


def map_in_batches[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], batch_size: int = 250
) -> Generator[Result]:
    """`map_in_parallel` for a `function` that takes well under a millisecond."""
    return map_batches(lambda batch: list(map(function, batch)), items, batch_size)


def map_batches[Item, Result](
    function: Callable[[Sequence[Item]], list[Result]], items: Sequence[Item], batch_size: int = 250
) -> Generator[Result]:
    """`map_in_batches` for a `function` that takes a whole batch."""
    batches = [items[start : start + batch_size] for start in range(0, len(items), batch_size)]
    with closing(map_in_parallel(function, batches)) as results:
        yield from chain.from_iterable(results)


def call_in_parallel[Result](*functions: Callable[[], Result]) -> list[Result]:
    """The result of each function. The first runs in this process; the others are as in `map_in_parallel`."""
    return list(_map_in_forks(lambda function: function(), functions))


def _map_in_forks[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item]
) -> Iterator[Result]:
    # Another thread could hold a lock that a child needs.
    can_fork = launcher.CAN_FORK and threading.active_count() == 1
    process_count = min(os.process_cpu_count() or 1, MAX_PROCESSES) if can_fork else 1
    with ExitStack() as stack:
        # By an item's index modulo `process_count`. This process computes the items that have no pipe.
        pipes: dict[int, IO[bytes]] = {}
        with suppress(OSError):
            for offset in range(1, min(process_count, len(items))):
                reader, writer = os.pipe()
                pipes[offset] = stack.enter_context(os.fdopen(reader, "rb"))
                with os.fdopen(writer, "wb") as output, warnings.catch_warnings(action="ignore"):
                    if not (pid := os.fork()):
                        _run_child(map(function, items[offset::process_count]), output, [*pipes.values()])
                    stack.callback(_stop_child, pid)
                    fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        for index, item in enumerate(items):
            pipe = pipes.get(index % process_count)
            results: list[Result] = _read_result(pipe) if pipe else []
            yield results[0] if results else function(item)


def _run_child(results: Iterator[object], output: IO[bytes], readers: list[IO[bytes]]) -> NoReturn:
    try:
        # A collection would otherwise copy every page of the parent's objects.
        gc.freeze()
        # If the parent is killed, the next write then fails instead of blocking forever.
        for reader in readers:
            reader.close()
        for result in results:
            output.write(pickle.dumps([result]))
            output.flush()
    finally:
        os._exit(0)


def _read_result[Result](pipe: IO[bytes]) -> list[Result]:
    """One result, or none if the child has exited."""
    try:
        results: list[Result] = pickle.load(pipe)
    except EOFError, pickle.UnpicklingError:
        return []
    return results


def _stop_child(pid: int) -> None:
    # The child is already reaped if the calling program ignores SIGCHLD.
    with suppress(ProcessLookupError, ChildProcessError):
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
