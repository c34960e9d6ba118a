"""Redacting secrets in trials and verdicts. Only string values change: never a key, an id or a status."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from caselock.domain.case_record import CaseRecord, find_file_digests
from caselock.domain.trial import Change, Trial, Verdict
from caselock.privacy.secrets import SecretScanner

#: Keys whose values identify a message, a content part or a tool call.
_MESSAGE_ID_KEYS = frozenset({"role", "type", "id", "name", "tool_call_id"})


def map_strings(value: Any, transform: Callable[[str], str], skipped_keys: Collection[str] = ()) -> Any:
    """A copy of the JSON `value` with `transform` applied to its strings, except under `skipped_keys`."""
    if isinstance(value, str):
        return transform(value)
    if isinstance(value, list | tuple):
        return [map_strings(item, transform, skipped_keys) for item in value]
    if isinstance(value, dict):
        return {
            key: item if key in skipped_keys else map_strings(item, transform, skipped_keys)
            for key, item in value.items()
        }
    return value


def _map_changes(changes: list[Change], transform: Callable[[str], str]) -> list[Change]:
    return [replace(change, value=map_strings(change.value, transform)) for change in changes]


def _map_trial(trial: Trial, transform: Callable[[str], str]) -> Trial:
    """A copy of `trial` with `transform` applied to all the text that a grader can read."""
    return replace(
        trial,
        output=transform(trial.output),
        messages=map_strings(trial.messages, transform, _MESSAGE_ID_KEYS),
        calls=[
            replace(
                call,
                args=map_strings(call.args, transform),
                result=map_strings(call.result, transform),
                error=call.error and transform(call.error),
            )
            for call in trial.calls
        ],
        changes=_map_changes(trial.changes, transform),
        setup_changes=_map_changes(trial.setup_changes, transform),
        patch=trial.patch and replace(trial.patch, text=transform(trial.patch.text)),
        attachments={
            name: transform(data.decode(errors="surrogateescape")).encode(errors="surrogateescape")
            for name, data in trial.attachments.items()
        },
    )


def find_pinned_secrets(
    cases: Sequence[CaseRecord], files: Mapping[str, bytes], secrets: SecretScanner
) -> dict[str, list[str]]:
    """By case id, the secret variables whose values occur in its task, its oracle or a file that it names."""
    names_by_file = {digest: names for digest, data in files.items() if (names := secrets.find_names(data))}
    names_by_case = {}
    for case in cases if secrets.has_values else ():
        names = secrets.find_names(case.task, case.oracle)
        for digest in find_file_digests([case.task, case.oracle]) if names_by_file else ():
            names.update(names_by_file.get(digest, ()))
        if names:
            names_by_case[case.id] = sorted(names)
    return names_by_case


def encode_redacted_trial(
    trial: Trial, secrets: SecretScanner, encode: Callable[[Any], bytes], pinned_names: Collection[str] = ()
) -> bytes:
    """The JSON to store for `trial`.

    The variables in `pinned_names` have values that the case itself contains. Replacing those would hide
    nothing and would make the trial disagree with its oracle, so they are redacted in `error` only.
    """
    if trial.error:
        trial = replace(trial, error=secrets.redact_message(trial.error))
    data = encode(trial)
    names = secrets.find_names(data, *trial.attachments.values()).difference(pinned_names)
    if not names:
        return data
    redacted = _map_trial(trial, lambda text: secrets.redact_text(text, names))
    return data if encode(redacted) == data else encode(replace(redacted, redacted=sorted(names)))


def restore_trial(trial: Trial, secrets: SecretScanner) -> Trial:
    """`trial` as the agent produced it, for those variables in `trial.redacted` that `secrets` has."""
    return _map_trial(trial, lambda text: secrets.restore_text(text, trial.redacted))


def encode_redacted_verdict(
    verdict: Verdict, secrets: SecretScanner, encode: Callable[[Any], bytes]
) -> bytes:
    """The JSON to store for `verdict`. A judgment stays verbatim: the judge reads the redacted trial."""
    data = encode(verdict)
    if not (verdict.status == "grader_error" or b"://" in data or b"=" in data or secrets.find_names(data)):
        return data
    redact = secrets.redact_message
    checks = [
        replace(check, reason=redact(check.reason), evidence=map_strings(check.evidence, redact))
        for check in verdict.checks
    ]
    return encode(replace(verdict, reason=redact(verdict.reason), checks=checks))
