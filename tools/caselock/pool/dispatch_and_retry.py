"""Dispatching jobs to worker processes, and retrying the jobs of a worker that hung, died or was replaced.

A blocked trial is retried by `caselock.runner.run_and_retry` instead.
"""

import queue
import time
from collections import Counter, deque
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing
from itertools import chain, count, islice
from math import ceil
from typing import Literal

import msgspec
from msgspec import Struct

from caselock.domain.errors import CaselockError, InternalError
from caselock.pool.hosts import get_current_host
from caselock.worker.protocol import (
    DRAINING,
    INTERNAL_ERROR,
    ISOLATE,
    LAUNCH_ERROR,
    READY,
    StartMessage,
    WorkerSetup,
)

_POLL_INTERVAL_SECONDS = 0.05
#: If the first worker is still busy after this delay, one is started for each remaining CPU.
_SCALE_UP_DELAY_SECONDS = 0.04
#: A worker reports a timeout itself. One that is unresponsive this much longer is hung in native code.
_GRACE_SECONDS = 4
#: Importing a large library or loading a model does not count toward a job's timeout.
_STARTUP_TIMEOUT_SECONDS = 120
#: As many jobs are prefetched as finished within this window: none if jobs are slow, many if they are fast.
_PREFETCH_WINDOW_SECONDS = 0.05
_MAX_PREFETCH_JOBS = 2048
_CHUNKS_PER_WINDOW = 32
_MAX_HOST_FAILURES = 3


class Job[Tag](Struct, gc=False):
    setup: WorkerSetup
    #: One line of JSON for the setup's handler.
    payload: bytes
    #: Not sent to the worker; returned with the result.
    tag: Tag
    #: Its worker was lost once, so it is retried in a dedicated worker.
    is_isolated: bool = False
    host_failure_count: int = 0


class JobFailure(Struct):
    """Why a job has no result.

    `interrupted`: its worker was lost while it ran concurrent jobs. It is retried, so a result follows.
    `hung` and `died`: it was the only running job. `unstarted`: no worker could start, or load its code.
    `internal`: caselock's own code raised an exception in its worker.
    """

    kind: Literal["interrupted", "hung", "died", "unstarted", "internal"]
    reason: str
    #: What an interrupted job had produced, if its worker could report that.
    partial_result: bytes = b""


class PoolOptions(Struct, frozen=True):
    #: The maximum number of running jobs.
    concurrency: int
    environment: Mapping[str, str]
    #: If false, a job is taken from the iterable only when it can start immediately.
    can_prefetch: bool = True


def execute_jobs[Tag](
    jobs: Iterable[Job[Tag]], options: PoolOptions
) -> Generator[list[tuple[Tag, bytes | JobFailure]]]:
    """Run `jobs` in a new pool, whose workers are stopped afterward. See `WorkerPool.execute_jobs`."""
    with closing(WorkerPool[Tag](options)) as pool:
        yield from pool.execute_jobs(jobs)


class _Worker[Tag]:
    def __init__(self, setup: WorkerSetup, thread_count: int, pool: WorkerPool[Tag]) -> None:
        self.setup, self.thread_count = setup, thread_count
        self.jobs: dict[bytes, Job[Tag]] = {}
        self.is_ready = False
        #: It accepts no more jobs, and is removed when its last job ends.
        self.is_draining = False
        self.start_time = self.last_activity_time = time.monotonic()
        start = StartMessage(setup, thread_count, dict(pool.options.environment))
        self.process = pool.host.start_worker(start, lambda lines: pool.inbox.put((self, lines)))

    def get_load(self) -> float:
        return len(self.jobs) / self.thread_count

    def is_hung(self, now: float) -> bool:
        timeout = self.setup.timeout + (_GRACE_SECONDS if self.is_ready else _STARTUP_TIMEOUT_SECONDS)
        return bool(self.jobs) and now - self.last_activity_time > timeout


class WorkerPool[Tag]:
    """Workers stay alive between calls to `execute_jobs`, until `close` is called."""

    def __init__(self, options: PoolOptions) -> None:
        self.options, self.host = options, get_current_host()
        self.inbox: queue.SimpleQueue[tuple[_Worker[Tag], list[bytes]]] = queue.SimpleQueue()
        self.internal_error: InternalError | None = None
        self._new_jobs: Iterator[Job[Tag]] = iter(())
        #: False during a call to `execute_jobs`, and after one that did not run to its end.
        self.is_idle = True
        self._retry_queue: deque[Job[Tag]] = deque()
        self._workers: list[_Worker[Tag]] = []
        #: The workers that accept new jobs, by setup.
        self._available_workers: dict[WorkerSetup, list[_Worker[Tag]]] = {}
        self._single_worker_setups: set[WorkerSetup] = set()
        self._job_numbers = count(1)
        self._finish_times: deque[float] = deque(maxlen=_MAX_PREFETCH_JOBS)
        self._startup_failures: dict[WorkerSetup, JobFailure] = {}
        self._results: list[tuple[Tag, bytes | JobFailure]] = []
        process_count = min(options.concurrency, self.host.cpu_count)
        #: `concurrency` divided as evenly as possible among the processes, largest share first.
        self._thread_counts = [
            ceil((options.concurrency - index) / process_count) for index in range(process_count)
        ]

    def execute_jobs(self, jobs: Iterable[Job[Tag]]) -> Generator[list[tuple[Tag, bytes | JobFailure]]]:
        """Start jobs in order, and yield results as they arrive.

        After an exception in a worker's own code, the jobs already sent finish and `InternalError` is raised.
        """
        self._new_jobs, self.is_idle = iter(jobs), False
        while self.dispatch_jobs():
            if results := self.collect_results():
                yield results
        self.is_idle = True
        if self.internal_error:
            raise self.internal_error

    def dispatch_jobs(self) -> bool:
        """Send jobs up to the free capacity. Return False once every result has been collected."""
        now = time.monotonic()
        while self._finish_times and now - self._finish_times[0] > _PREFETCH_WINDOW_SECONDS:
            self._finish_times.popleft()
        draining_workers = [worker for worker in self._workers if worker.is_draining]
        draining_job_count = sum(len(worker.jobs) for worker in draining_workers)
        capacity = min(self.options.concurrency, self._scale_workers(now) + draining_job_count)
        if self.options.can_prefetch and not draining_workers:
            capacity += len(self._finish_times)
        capacity -= sum(len(worker.jobs) for worker in self._workers)
        batches: dict[_Worker[Tag], list[bytes]] = {}
        # Fast jobs go to one worker several at a time, since choosing it costs as much as sending a job.
        worker, chunk_size, chunk_end = None, 1 + len(self._finish_times) // _CHUNKS_PER_WINDOW, 0
        for job in islice(self._iter_pending_jobs(), max(capacity, 0)):
            if self._startup_failures and (failure := self._startup_failures.get(job.setup)):
                self._results.append((job.tag, failure))
                continue
            job_number = next(self._job_numbers)
            if not worker or job_number >= chunk_end or job.setup is not worker.setup or job.is_isolated:
                worker = self._select_worker(job)
                if not worker.jobs:
                    worker.last_activity_time = now
                chunk_end = job_number + (1 if worker.is_draining else chunk_size)
                lines = batches.setdefault(worker, [])
            worker.jobs[job_id := b"%d" % job_number] = job
            lines += job_id, b" ", job.payload, b"\n"
        for worker, lines in batches.items():
            worker.process.send_data(b"".join(lines))
        return bool(self._results) or any(worker.jobs for worker in self._workers)

    def _iter_pending_jobs(self) -> Iterator[Job[Tag]]:
        while not self.internal_error and (
            job := self._retry_queue.popleft() if self._retry_queue else next(self._new_jobs, None)
        ):
            yield job

    def _select_worker(self, job: Job[Tag]) -> _Worker[Tag]:
        if job.is_isolated or job.setup.isolated:
            worker = self._start_worker(job.setup, 1)
            worker.is_draining = True
            return worker
        if not (workers := self._available_workers.setdefault(job.setup, [])):
            workers.append(self._start_worker(job.setup, self._thread_counts[0]))
        if len(workers) == 1:
            return workers[0]
        return min(workers, key=_Worker.get_load)

    def _scale_workers(self, now: float) -> int:
        """Add workers for each setup whose first worker is still busy. Return the usable thread count."""
        self._available_workers = {}
        for worker in self._workers:
            if not worker.is_draining:
                self._available_workers.setdefault(worker.setup, []).append(worker)
        for setup, workers in self._available_workers.items():
            can_scale = len(workers) < len(self._thread_counts) and setup not in self._single_worker_setups
            if can_scale and workers[0].jobs and now - workers[0].start_time > _SCALE_UP_DELAY_SECONDS:
                unused_counts = Counter(self._thread_counts)
                unused_counts.subtract(worker.thread_count for worker in workers)
                workers += [self._start_worker(setup, size) for size in unused_counts.elements()]
            workers[:] = [worker for worker in workers if worker.is_ready] or workers[:1]
        available_workers = chain.from_iterable(self._available_workers.values())
        return sum(worker.thread_count for worker in available_workers) or self._thread_counts[0]

    def _start_worker(self, setup: WorkerSetup, thread_count: int) -> _Worker[Tag]:
        self._workers.append(_Worker(setup, thread_count, self))
        return self._workers[-1]

    def collect_results(self) -> list[tuple[Tag, bytes | JobFailure]]:
        """Wait up to one poll interval for a result, and return all that have arrived."""
        try:
            self._handle_lines(*self.inbox.get(timeout=0 if self._results else _POLL_INTERVAL_SECONDS))
            while True:
                self._handle_lines(*self.inbox.get_nowait())
        except queue.Empty:
            now = time.monotonic()
        for worker in list(self._workers):
            if worker.is_hung(now):
                self._handle_worker_failure(worker, is_hung=True)
            elif worker.is_draining and not worker.jobs:
                self._remove_worker(worker)
        results, self._results = self._results, []
        return results

    def _handle_lines(self, worker: _Worker[Tag], lines: list[bytes]) -> None:
        if worker not in self._workers:
            return
        if not lines:
            self._handle_worker_failure(worker, is_hung=False)
        worker.last_activity_time = now = time.monotonic()
        for line in lines:
            kind, _, body = line.partition(b" ")
            if job := worker.jobs.pop(kind, None):
                self._results.append((job.tag, body))
                self._finish_times.append(now)
            elif kind == READY:
                worker.is_ready = True
            elif kind == DRAINING:
                worker.is_draining, running_ids = True, body.split()
                queued_ids = [job_id for job_id in worker.jobs if job_id not in running_ids]
                self._retry_queue += map(worker.jobs.pop, queued_ids)
            elif kind == ISOLATE:
                self._isolate_jobs(worker, msgspec.json.decode(body, type=dict[str, bytes]))
                return
            elif kind == INTERNAL_ERROR:
                self._record_internal_error(worker, *msgspec.json.decode(body))
            elif kind == LAUNCH_ERROR:
                raise CaselockError(f"A Dask worker cannot start the code: {msgspec.json.decode(body)}")

    def _report_failure(self, jobs: Iterable[Job[Tag]], failure: JobFailure) -> None:
        self._results += [(job.tag, failure) for job in jobs]

    def _isolate_jobs(self, worker: _Worker[Tag], partial_results: dict[str, bytes]) -> None:
        worker.setup.isolated = True
        self._remove_worker(worker)
        reason = "restarted in a process of its own, to keep trials apart"
        for job_id, result in partial_results.items():
            self._report_failure([worker.jobs[job_id.encode()]], JobFailure("interrupted", reason, result))
        self._retry_queue += worker.jobs.values()

    def _record_internal_error(self, worker: _Worker[Tag], job_id: str | None, details: str) -> None:
        self.internal_error = self.internal_error or InternalError(f"in a worker process:\n{details.strip()}")
        # The exception's message stays out of the stored reason, since nothing has redacted it.
        failure = JobFailure("internal", "caselock itself raised an exception in the worker process")
        for failed_id in [job_id.encode()] if job_id else list(worker.jobs):
            if job := worker.jobs.pop(failed_id, None):
                self._results.append((job.tag, failure))
        # Without a `job_id` the worker itself is broken. A draining worker with no jobs is removed.
        worker.is_draining |= not job_id

    def _remove_worker(self, worker: _Worker[Tag]) -> int | None:
        self._workers.remove(worker)
        return worker.process.terminate_process()

    def _handle_worker_failure(self, worker: _Worker[Tag], *, is_hung: bool) -> None:
        """Decide which of a lost worker's jobs are retried, and which have failed."""
        exit_code, jobs = self._remove_worker(worker), list(worker.jobs.values())
        reason = "its process stopped responding" if is_hung else f"its process ended with code {exit_code}"
        # A worker starts jobs in order, so only the first `thread_count` can have been running.
        running_jobs = jobs[: worker.thread_count] if worker.is_ready else []
        if exit_code is None and not is_hung:
            self._handle_host_failure(jobs, len(running_jobs))
        elif len(running_jobs) == 1:
            self._report_failure(running_jobs, JobFailure("hung" if is_hung else "died", reason))
            self._retry_queue += jobs[1:]
        elif worker.is_ready:
            for job in running_jobs:
                job.is_isolated = True
            self._report_failure(running_jobs, JobFailure("interrupted", reason))
            self._retry_queue += jobs
        elif any(other.is_ready and other.setup is worker.setup for other in self._workers):
            # Memory may suffice for only one copy of the code, so the running worker takes the jobs.
            self._single_worker_setups.add(worker.setup)
            self._retry_queue += jobs
        else:
            failure = JobFailure("unstarted", f"{reason} while importing the code")
            self._startup_failures[worker.setup] = failure
            self._report_failure(jobs, failure)

    def _handle_host_failure(self, jobs: list[Job[Tag]], running_count: int) -> None:
        for index, job in enumerate(jobs):
            job.host_failure_count += 1
            if job.host_failure_count > _MAX_HOST_FAILURES:
                self._report_failure([job], JobFailure("unstarted", "the cluster kept losing its machine"))
                continue
            if index < running_count:
                self._report_failure([job], JobFailure("interrupted", "the cluster lost its machine"))
            self._retry_queue.append(job)

    def close(self) -> None:
        """Stop the workers; kill them if jobs are still running."""
        for worker in self._workers:
            worker.process.request_shutdown()
        for worker in self._workers:
            worker.process.terminate_process(is_graceful=self.is_idle and worker.is_ready)


def execute_single_job(setup: WorkerSetup, payload: bytes, environment: Mapping[str, str]) -> bytes:
    """Run one job that is not a trial. Raises `CaselockError` if its worker is lost."""
    [[(_, result)]] = execute_jobs([Job(setup, payload, None)], PoolOptions(1, environment))
    if isinstance(result, JobFailure):
        raise CaselockError(f"Loading {', '.join(setup.code)} failed: {result.reason}.")
    return result
