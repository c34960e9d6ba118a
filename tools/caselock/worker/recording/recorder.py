"""One trial's model calls: each is recorded, or answered from an earlier run's record."""

import os
import threading
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any, NoReturn

import msgspec
from msgspec.structs import replace

from caselock.domain.digests import compute_digest, shorten_digest
from caselock.domain.errors import TrialStopped
from caselock.domain.trial import Caller, Ending, Message, ModelCall, Usage
from caselock.privacy.secrets import SecretScanner
from caselock.providers.client import RawReply
from caselock.providers.endpoints import digest_address
from caselock.providers.failures import ProviderFailure
from caselock.providers.replies import ModelReply, read_reply
from caselock.providers.usage import record_request_target
from caselock.providers.wire_formats import ParsedRequest
from caselock.worker.media import replace_media_data
from caselock.worker.recording.replay import ReplayIndex, ReplaySettings, decode_response, was_cancelled
from caselock.worker.recording.requests import RequestEncoder, expand_request, parse_request

#: A larger response, such as a batch of embeddings, is compressed so that grading need not parse it.
_MAX_PLAIN_RESPONSE_BYTES = 1 << 16
_MAX_PENDING_BYTES = 1 << 20
#: Replayed in place of a connection that failed.
_UNAVAILABLE_STATUS = 503
#: How much later than in the recording a caller may cancel a replayed request.
_CANCELLATION_GRACE_SECONDS = 1


class RecorderSettings:
    """What the recorders of a worker share."""

    def __init__(self, secrets: SecretScanner, replay: ReplaySettings | None) -> None:
        self.secrets, self.is_replaying = secrets, replay is not None
        self.is_offline = bool(replay and replay.is_offline)
        self.shared_index = ReplayIndex(replay.shared_calls if replay else (), self.is_offline)
        for name, value in replay.variables.items() if replay else ():
            if value is None:
                os.environ.pop(name, None)
            elif not os.environ.get(name):
                os.environ[name] = value


class Exchange:
    """One HTTP request to a model. The sender adds the response to it, unless `replayed` has one."""

    replayed: RawReply | None = None
    #: The whole request, once it is parsed. `call` holds only the part that is new.
    request: dict[str, Any]
    #: None until the response is parsed, and if the caller cancelled it.
    reply: ModelReply | None = None
    is_finished = False
    _is_complete = True
    _error_name: str | None = None
    #: Set if the recorded caller cancelled the request. After the partial body in `replayed`, the sender
    #: waits this many seconds for the same cancellation.
    cancellation_timeout: float | None = None
    _parsed_request: ParsedRequest | None = None
    #: Reverses the response's `Content-Encoding`.
    decode_content: Callable[[bytes], bytes] = bytes

    def __init__(
        self, recorder: "Recorder", call: ModelCall, url: str, body: bytes, transcript_index: int
    ) -> None:
        self._recorder, self.call, self.url = recorder, call, url
        #: The bodies are released once they are parsed.
        self.request_body, self.response_body = body, b""
        #: The length of the trial's transcript when the request was sent.
        self.transcript_index = transcript_index
        self.start_time = self.end_time = time.perf_counter()
        self.chunks: list[bytes] = []

    @property
    def parsed_request(self) -> ParsedRequest:
        self._parsed_request = self._parsed_request or parse_request(self.call.api, self.request)
        return self._parsed_request

    @property
    def is_successful(self) -> bool:
        return bool(self.reply and not self.reply.failure)

    @property
    def message(self) -> Message | None:
        return self.reply.message if self.reply and not self.reply.failure else None

    async def wait_for_cancellation(self) -> None:
        if self.cancellation_timeout:
            import asyncio

            await asyncio.sleep(self.cancellation_timeout)
            self.report_missing_cancellation()

    def report_missing_cancellation(self) -> NoReturn:
        reason = "the recorded trial cancelled a model request, so the rest of its response has no recording"
        self._recorder.stop_trial("blocked", reason)

    def record_response(self, status: int, body: bytes) -> None:
        self.call.status, self.chunks = status, [body]
        self.finish_response()

    def finish_response(self, *, is_complete: bool = True) -> None:
        """Unless `is_complete`, the caller stopped reading, so a truncated response is no failure."""
        if not self.is_finished:
            self.is_finished, self._is_complete = True, is_complete
            self.response_body, self.chunks = self.decode_content(b"".join(self.chunks)), []
            self.end_time = time.perf_counter()
            self._recorder.add_response(self)

    def record_error(self, error: BaseException) -> None:
        """For an error that the HTTP client raised. One that is not an `Exception` is a cancellation."""
        if isinstance(error, Exception) and not self.is_finished:
            self.call.status, self.chunks, self._error_name = 0, [], type(error).__name__
        self.finish_response(is_complete=isinstance(error, Exception))

    def parse_response(self) -> None:
        call, body, self.response_body = self.call, self.response_body, b""
        if not call.is_replayed:
            call.seconds = round(self.end_time - self.start_time, 4)
        if self._error_name:
            detail = f"the endpoint did not answer ({self._error_name})"
            reply = ModelReply(None, Usage(), ProviderFailure(kind="outage", detail=detail))
        else:
            reply = read_reply(call.api, call.status, body)
        if call.status:
            self._recorder.store_response(call, body, reply)
        if not self._is_complete and reply.failure and call.status < 300:
            return
        self.reply, call.failure = reply, reply.failure.kind if reply.failure else None
        if not reply.failure or reply.usage.input_tokens or reply.usage.output_tokens:
            call.usage, model = reply.usage, self.request.get("model")
            record_request_target(reply.usage, model if isinstance(model, str) else None, self.url)


class Recorder:
    """Bodies are parsed in batches, which costs a fraction of parsing each between an SDK's own steps."""

    #: Why the trial must end, whatever the agent does with the exception.
    stop: tuple[Ending, str] | None = None
    is_closed = False
    #: Describes model traffic that was seen but could not be recorded.
    unrecorded_traffic: str | None = None
    #: The trial ended early, so the threads and tasks that it leaves behind must stop too.
    is_aborted = False
    #: The agent is a program with its own model client.
    is_for_app = False
    #: Set if the model's tool calls are the trial's steps, because the app has its own tools.
    max_steps: int | None = None
    has_placeholders = False
    _step_count = _pending_bytes = 0
    #: An upper bound on the tool calls in the responses that are not parsed yet.
    _pending_step_bound = 0

    def __init__(
        self,
        settings: RecorderSettings,
        recorded_calls: Sequence[ModelCall] = (),
        transcript: Sequence[object] = (),
        get_placeholders: Callable[[], Mapping[bytes, bytes]] = dict,
    ) -> None:
        """`get_placeholders` maps JSON text that differs in each run, such as a directory, to names."""
        self.settings, self.recorded_calls = settings, recorded_calls
        self._transcript, self._get_placeholders = transcript, get_placeholders
        self.exchanges: list[Exchange] = []
        #: Those of the leading `exchanges` that are parsed.
        self._requests: list[dict[str, Any]] = []
        self._pending_responses: list[Exchange] = []
        #: The start and end of each replayed call in the trial that recorded it.
        self.replayed_intervals: list[tuple[float, float]] = []
        #: When the built-in client began each wait for a rate limit, by `time.perf_counter`.
        self.delay_start_times: list[float] = []
        self.start_time = time.perf_counter()
        self._encoder, self._lock = RequestEncoder(), threading.Lock()

    @cached_property
    def _index(self) -> ReplayIndex:
        return ReplayIndex(self.recorded_calls, self.settings.is_offline)

    def start_exchange(
        self, api: str, url: str, body: bytes, caller: Caller, *, is_cancellable: bool = False
    ) -> Exchange:
        """Raises `TrialStopped` if it must not be sent.

        With `is_cancellable`, the sender handles `Exchange.cancellation_timeout`.
        """
        if self.stop or self.is_closed:
            raise TrialStopped
        exchange = Exchange(
            self, ModelCall(api, "", {}, None, caller), url, replace_media_data(body), len(self._transcript)
        )
        with self._lock:
            self.exchanges.append(exchange)
            self._pending_bytes += len(body)
            if not self.settings.is_replaying:
                return exchange
            self._parse_pending_bodies()
            recorded_call = exchange in self.exchanges and self._find_recorded_call(exchange)
        if recorded_call:
            self._replay_call(exchange, recorded_call)
            if exchange.cancellation_timeout and not is_cancellable:
                exchange.report_missing_cancellation()
        return exchange

    def _find_recorded_call(self, exchange: Exchange) -> ModelCall | None:
        key = exchange.call.api, exchange.call.endpoint, exchange.request
        call = self._index.take_call(*key) or self.settings.shared_index.take_call(*key, is_repeatable=True)
        if not call and self.settings.is_offline:
            exchange.is_finished = exchange.call.is_replayed = True
            index = self.settings.shared_index if exchange.call.caller == "import" else self._index
            reason = f"model request {len(self.exchanges)} has no recording: {index.describe_miss(*key)}"
            self.stop_trial("blocked", reason)
        return call

    def _replay_call(self, exchange: Exchange, recorded_call: ModelCall) -> None:
        body = self.restore_placeholders(decode_response(recorded_call))
        is_json = not body or body.lstrip()[:1] in (b"{", b"[")
        # The official SDKs then skip their backoff, after which they would get the same failure.
        headers = {"content-type": "application/json" if is_json else "text/event-stream; charset=utf-8"}
        headers |= {"x-should-retry": "false"} if recorded_call.failure else {}
        status = recorded_call.status or (_UNAVAILABLE_STATUS if recorded_call.failure else 200)
        exchange.replayed = RawReply(status, headers, body)
        exchange.call.is_replayed, exchange.call.seconds = True, recorded_call.seconds
        exchange.call.endpoint = recorded_call.endpoint
        if was_cancelled(recorded_call):
            exchange.cancellation_timeout = recorded_call.seconds + _CANCELLATION_GRACE_SECONDS
        else:
            self.replayed_intervals.append((recorded_call.start, recorded_call.start + recorded_call.seconds))
        exchange.call.status, exchange.chunks = exchange.replayed.status, [body]
        exchange.finish_response(is_complete=bool(recorded_call.failure))
        if recorded_call.usage and exchange.call.usage:
            exchange.call.usage = replace(recorded_call.usage, is_replayed=True)

    def note_unrecorded_traffic(self, description: str) -> None:
        self.unrecorded_traffic = description
        if self.settings.is_offline:
            self.stop_trial("blocked", f"{description} cannot be recorded, so it cannot be replayed")

    def stop_trial(self, ending: Ending, reason: str) -> NoReturn:
        self.stop = self.stop or (ending, reason)
        raise TrialStopped

    def add_response(self, exchange: Exchange) -> None:
        with self._lock:
            self._pending_responses.append(exchange)
            self._pending_bytes += len(exchange.response_body)
            self._pending_step_bound += exchange.response_body.count(b'"name"')
            may_exceed_steps = (
                self.max_steps is not None and self._step_count + self._pending_step_bound > self.max_steps
            )
            if may_exceed_steps or self._pending_bytes > _MAX_PENDING_BYTES or self.settings.is_replaying:
                self._parse_pending_bodies()

    def _parse_pending_bodies(self) -> None:
        for exchange in self.exchanges[len(self._requests) :]:
            self._parse_request(exchange)
        responses, self._pending_responses = self._pending_responses, []
        self._pending_bytes = self._pending_step_bound = 0
        for exchange in responses:
            exchange.parse_response()
            if exchange.call.caller == "agent" and (message := exchange.message):
                self._step_count += len(message.get("tool_calls") or ())
        if self.max_steps is not None and self._step_count > self.max_steps and not self.stop:
            self.stop = "step_limit", f"reached the limit of {self.max_steps} tool calls"

    def _parse_request(self, exchange: Exchange) -> None:
        call, body, exchange.request_body = exchange.call, exchange.request_body, b""
        try:
            call.request, call.base = self._encoder.encode_request(self._insert_placeholders(body))
        except ValueError:
            exchange.request = {}
            self.exchanges.remove(exchange)
            self.note_unrecorded_traffic("a request that is not a JSON object")
            return
        call.endpoint, call.start = _digest_url(exchange.url), round(exchange.start_time - self.start_time, 4)
        exchange.request = expand_request(call, self._requests)
        self._requests.append(exchange.request)

    def store_response(self, call: ModelCall, body: bytes, reply: ModelReply) -> None:
        stored_body = self._insert_placeholders(body)
        if type(reply.document) is dict and len(body) <= _MAX_PLAIN_RESPONSE_BYTES:
            call.response = reply.document if stored_body is body else msgspec.json.decode(stored_body)
        # A stream can split a secret across its events, where no redaction would find it.
        elif not self.settings.secrets.find_names(msgspec.json.encode(reply.message)):
            call.compressed_response = zlib.compress(stored_body, 1)

    def _insert_placeholders(self, original: bytes) -> bytes:
        """Returns `original` itself if nothing is replaced."""
        data = original
        for value, placeholder in self._get_placeholders().items():
            data = data.replace(value, placeholder)
        if names := self.settings.secrets.find_names(data):
            data = self.settings.secrets.redact_text(data.decode(errors="replace"), names).encode()
        self.has_placeholders |= data is not original
        return data

    def restore_placeholders(self, data: bytes) -> bytes:
        for value, placeholder in self._get_placeholders().items():
            data = data.replace(placeholder, value)
        return self.settings.secrets.restore_json(data)

    def close(self, *, is_aborted: bool = False) -> None:
        """Later requests are refused. Those in flight are stored with what has arrived."""
        self.is_closed, self.is_aborted = True, is_aborted or bool(self.stop)
        for exchange in list(self.exchanges):
            if not exchange.is_finished:
                exchange.finish_response(is_complete=False)
        if self.exchanges:
            with self._lock:
                self._parse_pending_bodies()

    def release_trial(self) -> None:
        """Call this once the result is encoded. Without the reference cycle, the trial is freed at once."""
        self._get_placeholders = dict


@lru_cache(maxsize=64)
def _digest_url(url: str) -> str:
    return shorten_digest(compute_digest(list(digest_address(url, {}))), 16)
