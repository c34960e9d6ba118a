"""Attributing a model call to the trial that makes it, through threads, tasks and executors."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec import Struct

from caselock.domain.errors import TrialStopped
from caselock.domain.trial import Caller
from caselock.worker.observations import get_job_context

if TYPE_CHECKING:
    from caselock.worker.recording.recorder import Exchange, Recorder


class CallOrigin(NamedTuple):
    recorder: "Recorder"
    caller: Caller


_origin: ContextVar[CallOrigin | None] = ContextVar("model_call_origin", default=None)
#: An HTTP client may be built on another, which must not record the request again.
is_sending: ContextVar[bool] = ContextVar("is_sending_model_request", default=False)


class _WorkerState(Struct):
    #: The first job's, and whether the worker has started another.
    first_origin: CallOrigin | None = None
    has_several_jobs: bool = False
    #: By the id of the thread that runs the job.
    origins_by_thread: dict[int, CallOrigin] = {}


_state = _WorkerState()


def start_recording(recorder: "Recorder", caller: Caller) -> None:
    """Record the calls of this thread, and of the threads and tasks that it starts, until the next job."""
    _origin.set(origin := CallOrigin(recorder, caller))
    _state.origins_by_thread[threading.get_ident()] = origin
    if _state.first_origin and _state.first_origin.caller != "import":
        _state.has_several_jobs = True
    else:
        _state.first_origin = origin


@contextmanager
def use_call_origin(recorder: "Recorder", caller: Caller) -> Iterator[None]:
    token = _origin.set(CallOrigin(recorder, caller))
    try:
        yield
    finally:
        _origin.reset(token)


def get_call_origin() -> CallOrigin:
    """If it is not known which of a worker's jobs is calling, each is restarted in a process of its own."""
    for origin in (_origin.get(), _state.origins_by_thread.get(threading.get_ident())):
        # A thread or task can outlive the job that started it, and then serve other jobs.
        if origin and (not origin.recorder.is_closed or origin.recorder.is_aborted):
            return origin
    return get_only_origin()


def get_only_origin() -> CallOrigin:
    """The origin of the worker's only job. A worker with several restarts each in a process of its own."""
    if _state.first_origin and not _state.has_several_jobs:
        return _state.first_origin
    get_job_context().has_unattributed_call = True
    get_job_context().request_isolation()
    raise TrialStopped


class SendingContext:
    """Entered while an exchange's request is being sent. A class is cheaper than `contextmanager`."""

    def __init__(self, exchange: "Exchange | None") -> None:
        self._exchange = exchange

    def __enter__(self) -> None:
        self._token = is_sending.set(True)

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        is_sending.reset(self._token)
        if error and self._exchange:
            self._exchange.record_error(error)


def _bind_origin(function: Callable[..., Any]) -> Callable[..., Any]:
    origin = _origin.get()

    def run_with_origin(*args: Any, **kwargs: Any) -> Any:
        token = _origin.set(origin)
        try:
            return function(*args, **kwargs)
        finally:
            _origin.reset(token)

    return run_with_origin


def patch_threads(module: Any) -> None:
    start_thread = module.Thread.start

    @functools.wraps(start_thread)
    def start(thread: Any) -> None:
        thread.run = _bind_origin(thread.run)
        start_thread(thread)

    module.Thread.start = start


def patch_executors(module: Any) -> None:
    submit_call = module.ThreadPoolExecutor.submit

    @functools.wraps(submit_call)
    def submit(executor: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        # An interpreter pool pickles the function.
        is_isolated = type(executor).__module__ == "concurrent.futures.interpreter"
        return submit_call(executor, function if is_isolated else _bind_origin(function), *args, **kwargs)

    module.ThreadPoolExecutor.submit = submit


def patch_queues(module: Any) -> None:
    """The consumer of a queue that another trial has written to no longer belongs to one trial."""
    put_item, get_item = module.Queue._put, module.Queue._get

    def put(queue: Any, item: Any) -> None:
        if origin := _origin.get():
            is_shared = vars(queue).get("_caselock_writer", origin.recorder) is not origin.recorder
            queue._caselock_writer = None if is_shared else origin.recorder
        put_item(queue, item)

    def get(queue: Any) -> Any:
        origin = _origin.get()
        if origin and vars(queue).get("_caselock_writer", origin.recorder) is not origin.recorder:
            _origin.set(None)
        return get_item(queue)

    module.Queue._put, module.Queue._get = put, get
