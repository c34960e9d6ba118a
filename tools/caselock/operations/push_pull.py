"""`caselock push` and `pull`: transfer snapshots and raw outputs with DVC, enforcing the privacy rules."""

import datetime
from collections.abc import Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec import Struct

from caselock.dataset.config import Config
from caselock.dataset.loading import read_dataset
from caselock.dataset.parsing import read_provenance
from caselock.domain.case_record import CaseRecord, find_case_file_digests
from caselock.domain.digests import compute_digest, digest_bytes, normalize_newlines
from caselock.domain.errors import CaselockError, format_names
from caselock.domain.lockfile import Lock, Pin
from caselock.domain.media import MediaFile
from caselock.locking.snapshot import Snapshot
from caselock.privacy.consent import is_basis
from caselock.privacy.secrets import SecretScanner
from caselock.storage import dvc, snapshots
from caselock.storage.cache import KeyedCache, compute_source_checksum
from caselock.storage.gitignore import GitIgnore, list_git_files, list_pack_files
from caselock.storage.lockfiles import get_lock_path, list_lock_paths, read_lock
from caselock.storage.outputs import seal_journals
from caselock.storage.packs import Pack
from caselock.storage.project import CONFIG_FILE, PathLike, Project
from caselock.storage.runs import StoredRun, find_run, list_stored_runs
from caselock.storage.trees import RevisionTree, WorkingTree
from caselock.validation.diff.revisions import read_dataset_leniently
from caselock.validation.personal_data import REMEDY, PersonalDataScanner
from caselock.validation.recorded_data import scan_model_requests

#: The size limit of one file in the folder remote, which is part of git history.
MAX_GIT_FILE_BYTES = 20 * 2**20
#: The limit on the media that one run or lock adds to it.
MAX_GIT_MEDIA_BYTES = 100 * 2**20
#: Without these, a clone is not a dataset, has no remote, or corrupts the folder remote.
_SETUP_FILES = (CONFIG_FILE, ".dvc/config", ".gitattributes", ".gitignore")
OTHER_REMOTE_HINT = (
    "Git history is forever, so use another DVC remote: `dvc remote add -d team s3://BUCKET/PATH` "
    "(after `pip install 'dvc[s3]'`), then push again."
)


class TransferFailure(Struct):
    #: A run, or a lockfile that has none.
    name: str
    reason: str


class PushResult(Struct):
    #: Runs, and lockfiles that have none.
    pushed: list[str]
    files: int
    size: int
    #: Pinned files whose content is in no current commit. The snapshot publishes them.
    uncommitted: list[str]
    withheld: list[TransferFailure]
    #: What to commit now.
    commit: list[str]

    @property
    def exit_code(self) -> int:
        return CaselockError.exit_code if self.withheld else 0


class PullResult(Struct):
    files: list[str]
    #: Runs and lockfiles that could not be fetched whole.
    unavailable: list[TransferFailure]

    @property
    def exit_code(self) -> int:
        return int(bool(self.unavailable))


class _TransferItem(NamedTuple):
    name: str
    lock: Lock
    run: StoredRun | None

    def list_packs(self, project: Project) -> list[Path]:
        return self.run.list_packs() if self.run else snapshots.list_lock_packs(project, self.lock)

    def list_git_files(self, project: Project, remote_directory: Path | None) -> list[Path]:
        if self.run:
            return list_git_files(self.run, remote_directory)
        lockfile = get_lock_path(project, self.lock.agent_name, self.lock.digest)
        return [lockfile, *list_pack_files(self.list_packs(project), remote_directory)]

    def list_pins(self) -> list[Pin]:
        scorings = self.run.list_scorings() if self.run else []
        return [*self.lock.pins, *(pin for scoring in scorings for pin in scoring.record.graders.values())]


def _list_transfer_items(project: Project, run: str | None) -> list[_TransferItem]:
    runs = [find_run(project, run)] if run else list_stored_runs(project)
    lock_paths = [] if run else sorted(set(list_lock_paths(project)) - {stored.lockfile for stored in runs})
    return [
        *(_TransferItem(stored.id, stored.lock, stored) for stored in runs),
        *(_TransferItem(project.get_relative_path(path), read_lock(path), None) for path in lock_paths),
    ]


def push(run: str | None = None, *, dry_run: bool = False, root: PathLike = ".") -> PushResult:
    """Push one run, or all local runs and locks. A run is pushed completely or not at all."""
    project = Project.from_path(root)
    remote_directory = dvc.find_remote_directory(project)
    if not dry_run:
        dvc.preload_upload(project)
    guard, gitignore = _PrivacyGuard(project), GitIgnore(project, remote_directory)
    secret_guard, result = _SecretGuard(project), PushResult([], 0, 0, [], [], [])
    items, paths = [], dict[Path, None]()
    for item in _list_transfer_items(project, run):
        try:
            if item.run and item.run.list_journals():
                with item.run.hold_write_lock():
                    seal_journals(item.run.outputs_directory)
            pending_paths = [path for path in item.list_packs(project) if _needs_push(path, remote_directory)]
            # Before the scan for secrets, which reads every byte.
            if pending_paths and remote_directory:
                _require_size_within_limit(pending_paths)
            for path in pending_paths:
                if path not in paths:
                    secret_guard.require_no_secrets(path)
            if pending_paths and remote_directory:
                guard.require_publishable(Snapshot(project, item.lock), item.run)
            was_ignored = not dry_run and gitignore.include(item.list_git_files(project, remote_directory))
        except CaselockError as error:
            # Purging is the remedy for a refused run, so its snapshot then stays local without an error.
            if run or not (item.run and item.run.is_purged):
                result.withheld.append(TransferFailure(item.name, str(error)))
            continue
        if pending_paths or was_ignored:
            paths |= dict.fromkeys(pending_paths)
            items.append(item)
    secret_guard.scanned_files.save_entries()
    if items:
        result.pushed, result.files = [item.name for item in items], len(paths)
        result.size = sum(path.stat().st_size for path in paths)
        head = RevisionTree(project, commit) if (commit := project.git.find_commit()) else None
        result.uncommitted = sorted(set(_find_uncommitted_files(project, head, items)))
        result.commit = ["lockfiles", *(["runs"] if project.runs_directory.is_dir() else [])]
        result.commit += [project.get_relative_path(remote_directory)] if remote_directory else []
        setup_files = (name for name in _SETUP_FILES if (project.root / name).is_file())
        result.commit += [name for name in setup_files if not (head and head.is_file(name))]
        if not dry_run:
            gitignore.exclude(paths)
            dvc.push_files(project, list(paths))
            # The names of the remote's objects are known only after the push.
            gitignore.include(list_pack_files(paths, remote_directory))
    return result


def _needs_push(path: Path, remote_directory: Path | None) -> bool:
    # Only DVC can tell what any other remote holds, and it uploads nothing twice.
    if remote_directory is None or not path.exists():
        return path.exists()
    return not dvc.is_pushed(remote_directory, path) or dvc.is_remote_copy_corrupted(remote_directory, path)


class _BinaryFields(Struct):
    """What packs store as base64: a trial's attachments, and a pinned file that is not UTF-8."""

    attachments: dict[str, bytes] = {}
    base64: bytes = b""


def _decode_binary_fields(line: bytes) -> bytes:
    if b'"attachments":' not in line and not line.startswith(b'{"base64":'):
        return b""
    fields = msgspec.json.decode(line, type=_BinaryFields)
    return b"\n".join([fields.base64, *fields.attachments.values()])


def _iter_contents(path: Path) -> Iterator[tuple[str, bytes]]:
    """The key and content of each record of a pack, or the content of a media file."""
    if file := MediaFile.from_file_name(path.name):
        yield "its content", file.read_verified(path.parent)
    else:
        yield from ((key, line + _decode_binary_fields(line)) for key, line in Pack(path))


class _SecretGuard:
    """Every push to an outside remote offers all packs again, so those without secrets are remembered."""

    def __init__(self, project: Project) -> None:
        self._project, self._secrets = project, SecretScanner(project.load_environment())
        source_checksum = compute_source_checksum("privacy/*.py", "operations/push_pull.py")
        self._scanner_key = [source_checksum, self._secrets.list_values()]
        self.scanned_files = KeyedCache[None](project, "files-without-secrets", None)

    def require_no_secrets(self, path: Path) -> None:
        key = compute_digest([self._scanner_key, path.name, dvc.compute_file_hash(path)])
        self.scanned_files.get_value(key, partial(self._scan_file, path))

    def _scan_file(self, path: Path) -> None:
        for key, content in _iter_contents(path):
            if kind := self._secrets.find_secret(content):
                raise CaselockError(
                    f"{self._project.get_relative_path(path)} holds {kind}, in {key}. Revoke it, take it "
                    "out of the code or the case, and run again; `caselock purge` removes these outputs."
                )


def _require_size_within_limit(paths: list[Path]) -> None:
    if (largest := max(path.stat().st_size for path in paths)) > MAX_GIT_FILE_BYTES:
        raise CaselockError(
            f"It has a file of {largest / 2**20:.0f} MB, over the {MAX_GIT_FILE_BYTES >> 20} MB that the "
            f"folder remote takes. {OTHER_REMOTE_HINT}"
        )
    media_size = sum(path.stat().st_size for path in paths if MediaFile.from_file_name(path.name))
    if media_size > MAX_GIT_MEDIA_BYTES:
        raise CaselockError(
            f"It has {media_size >> 20} MB of new media, over the {MAX_GIT_MEDIA_BYTES >> 20} MB that the "
            f"folder remote takes. {OTHER_REMOTE_HINT}"
        )


def _find_uncommitted_files(
    project: Project, head: RevisionTree | None, items: list[_TransferItem]
) -> Iterator[str]:
    pinned_files = {pair for item in items for pin in item.list_pins() for pair in pin.code.files.items()}
    for path, digest in pinned_files:
        data = head.read_file(path) if head and head.is_file(path) else None
        if data is None or digest_bytes(normalize_newlines(data)) != digest:
            yield path
    committed_cases = read_dataset(head, Config()).cases_by_id if head else {}
    committed = {case.digest for case in committed_cases.values()}
    new_cases: list[CaseRecord] = []
    for cases in {item.lock.cases.digest: item.lock.cases for item in items}.values():
        pinned_cases = snapshots.load_cases(project, cases, committed_cases)
        new_cases += [case for case in pinned_cases if case.digest not in committed]
    if not new_cases:
        return
    dataset = read_dataset(WorkingTree(project), Config())
    for case in new_cases:
        yield dataset.cases_by_id[case.id].path if case.id in dataset.cases_by_id else f"the case {case.id}"
    used_digests = find_case_file_digests(new_cases, dataset.files.contents)
    fixtures = (path for path, digest in dataset.files.digests.items() if digest in used_digests)
    for path in project.git.list_uncommitted(list(map(dataset.tree.get_git_path, fixtures))):
        yield project.get_relative_path(project.git.root / path)


def pull(run: str | None = None, *, root: PathLike = ".") -> PullResult:
    """Fetch what is missing for one run, or for all. Other commands fetch what they need."""
    project = Project.from_path(root)
    paths, unavailable = [], []
    for item in _list_transfer_items(project, run):
        try:
            paths += dvc.find_pullable_files(project, item.list_packs(project))
        except CaselockError as error:
            unavailable.append(TransferFailure(item.name, str(error)))
    return PullResult(list(map(project.get_relative_path, dvc.pull_files(project, paths))), unavailable)


class _PrivacyGuard:
    def __init__(self, project: Project) -> None:
        self._project = project
        self._accepted_digests: set[str] = set()

    @cached_property
    def _scanner(self) -> PersonalDataScanner:
        return PersonalDataScanner(read_dataset_leniently(WorkingTree(self._project)))

    @cached_property
    def _committed_cases(self) -> dict[str, CaseRecord]:
        commit = self._project.git.find_commit()
        return read_dataset_leniently(RevisionTree(self._project, commit)).cases_by_id if commit else {}

    def require_publishable(self, snapshot: Snapshot, run: StoredRun | None) -> None:
        """Raise `CaselockError` if the snapshot or the run holds data that must stay out of git history."""
        cases, files = list(snapshot.cases), dict(snapshot.files)
        for scoring in run.list_scorings() if run else ():
            if oracles := scoring.record.oracles:
                cases += snapshots.load_cases(self._project, oracles)
                files |= snapshots.load_files(self._project, oracles.files)
        for case in cases:
            if case.digest not in self._accepted_digests and b'"source":' in case.rest:
                self._require_consent(case)
                if kinds := self._scanner.scan_case(case, files):
                    raise CaselockError(
                        f"The case {case.id}, as pinned, holds personal data "
                        f"({format_names(sorted(kinds))}). {REMEDY}. "
                        "Purge a run that an agent made before the case was redacted."
                    )
                self._accepted_digests.add(case.digest)
        if run and run.record.imported_from and (flagged := self._scanner.scan_run(run, snapshot.cases)):
            case_ids = format_names(sorted(flagged))
            raise CaselockError(f"The outputs for {case_ids} hold personal data. {REMEDY}.")
        if run and (kinds_by_case := scan_model_requests(self._scanner, run, snapshot)):
            kind_names = format_names(sorted(set().union(*kinds_by_case.values())))
            raise CaselockError(
                f"In {format_names(sorted(kinds_by_case))}, the agent sent its model personal data "
                f"({kind_names}) that is in neither the case nor the code. {OTHER_REMOTE_HINT} "
                "If the data is not real, add it to privacy.keep."
            )

    def _require_consent(self, case: CaseRecord) -> None:
        """A snapshot adds nothing to git history if the case is committed, with valid consent."""
        if not (read_provenance(case).is_production or read_provenance(case).expiry):
            return
        committed = self._committed_cases.get(case.id)
        if committed is None or committed.task_digest != case.task_digest:
            problem = "is not committed. Commit it first"
        else:
            # A withdrawal of consent applies before it is committed.
            current = self._scanner.dataset.cases_by_id.get(case.id, committed)
            sources = [read_provenance(committed), read_provenance(current)]
            if any(source.is_production and not is_basis(source.consent) for source in sources):
                problem = "has no consent. Commit it with source.consent"
            elif (expiry := sources[-1].expiry) and expiry < datetime.date.today().isoformat():
                problem = f"expired on {expiry}"
            else:
                return
        raise CaselockError(
            f"The case {case.id} comes from production or has an expiry, and {problem}. {OTHER_REMOTE_HINT}"
        )
