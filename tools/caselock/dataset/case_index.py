"""Parses a tree's case files through an on-disk cache that is keyed by git blob id.

A cache file is a sequence of segments. Each has a header, a table of records by blob id, and the records'
content. The content of a large file stays on disk, so a loaded case takes little more memory than its labels.
"""

import struct
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import cache, lru_cache
from itertools import batched, groupby, islice
from math import ceil
from typing import Any, NamedTuple
from zlib import crc32

import msgspec
from msgspec.structs import replace

from caselock.dataset.parsing import parse_cases
from caselock.domain.case_record import ByteSource, CaseRecord
from caselock.domain.errors import CaselockError, Finding
from caselock.processes.parallel_map import map_in_parallel
from caselock.storage.cache import open_cache, write_and_open_cache
from caselock.storage.project import Project
from caselock.storage.trees import Tree

#: A case's path selects its cache file, so that reading or writing never copies the whole index.
_SHARD_COUNT = 16
BATCH_SIZE = 400
#: Per shard, the entries kept for versions of cases on other branches and revisions.
_MAX_UNUSED_ENTRIES = 300
#: Parsing a case costs about as much as rewriting this many entries.
_REWRITE_RATIO = 100
#: The sizes of a segment's table and content.
_HEADER = struct.Struct("<QQ")

_decode_table = msgspec.msgpack.Decoder(dict[str, msgspec.Raw]).decode
_decode_record = msgspec.msgpack.Decoder(CaseRecord).decode


class _Segment(NamedTuple):
    source: ByteSource
    table_start: int
    content_start: int


#: By blob id, an encoded record and the segment that has its content.
_Entries = dict[str, tuple[msgspec.Raw, _Segment]]


def _encode_segment(records: Mapping[str, CaseRecord]) -> bytes:
    table, content = {}, bytearray()
    for blob_id, record in records.items():
        table[blob_id] = replace(record, storage=b"", offset=len(content))
        content += record.read_content()
    encoded_table = msgspec.msgpack.encode(table)
    return b"".join((_HEADER.pack(len(encoded_table), len(content)), encoded_table, content))


def _iter_segments(source: ByteSource) -> Iterator[_Segment]:
    offset = 0
    while offset < len(source):
        table_start = offset + _HEADER.size
        table_size, content_size = _HEADER.unpack(source[offset:table_start])
        yield _Segment(source, table_start, table_start + table_size)
        offset = table_start + table_size + content_size


def _read_entries(sources: Iterable[ByteSource]) -> _Entries:
    return {
        blob_id: (encoded_record, segment)
        for source in sources
        for segment in _iter_segments(source)
        for blob_id, encoded_record in _decode_table(
            source[segment.table_start : segment.content_start]
        ).items()
    }


def _load_record(encoded_record: msgspec.Raw, segment: _Segment) -> CaseRecord:
    record = _decode_record(encoded_record)
    record.storage = segment.source
    record.offset += segment.content_start
    return record


class _Shard:
    def __init__(self, project: Project, name: str, reserved_count: int) -> None:
        self._project, self._name = project, name
        #: The cache file, and then segments that are too few to be worth rewriting it.
        self.sources: tuple[ByteSource, ...] = (open_cache(project, name) or b"",)
        self._unsaved_count = 0
        #: The most entries that one tree has used. A tree that lists only some cases must not evict them.
        self._max_used_count = reserved_count

    def add_segments(self, entries: _Entries, segments: Sequence[bytes], used_ids: set[str]) -> _Entries:
        """Return the entries after adding `segments` to `entries`, which are those of `self.sources`."""
        self._unsaved_count += len(used_ids - entries.keys())
        if segments and self._unsaved_count * _REWRITE_RATIO > len(entries):
            unused_ids = (blob_id for blob_id in entries if blob_id not in used_ids)
            retained_ids = [blob_id for blob_id in entries if blob_id in used_ids]
            retained_ids += islice(unused_ids, self._max_used_count + _MAX_UNUSED_ENTRIES)
            retained = _encode_segment({blob_id: _load_record(*entries[blob_id]) for blob_id in retained_ids})
            self.sources = (write_and_open_cache(self._project, self._name, b"".join([*segments, retained])),)
            entries, self._unsaved_count = _read_entries(self.sources), 0
        elif segments:
            self.sources += tuple(segments)
            entries = entries | _read_entries(segments)
        self._max_used_count = max(self._max_used_count, len(used_ids))
        return entries


class _ScannedBatch(NamedTuple):
    shard: int
    #: For each path, None if the file has `findings`.
    blob_ids: list[str | None]
    #: The records that the shard lacks. Empty if there are none.
    segment: bytes
    findings: list[Finding]


def _scan_batch(tree: Tree, shard: int, paths: Sequence[str], entries: _Entries) -> _ScannedBatch:
    blob_ids: dict[str, str] = {}
    new_files, records, findings = {}, {}, []
    for path, blob_id, data in list(tree.scan_files(paths, entries)):
        try:
            if blob_id not in entries:
                new_files[path] = tree.read_file(path) if data is None else data
            blob_ids[path] = blob_id
        except CaselockError as error:
            findings.append(Finding("error", "bad-file", str(error), path))
    for path, result in zip(new_files, parse_cases(new_files.items()), strict=True):
        if isinstance(result, list):
            findings += result
            del blob_ids[path]
        else:
            records[blob_ids[path]] = result
    segment = _encode_segment(records) if records else b""
    return _ScannedBatch(shard, list(map(blob_ids.get, paths)), segment, findings)


def _split_evenly(paths: Sequence[str]) -> Iterator[Sequence[str]]:
    """Processes take batches in turn, so a short last batch in each shard could always go to the same one."""
    return batched(paths, ceil(len(paths) / ceil(len(paths) / BATCH_SIZE)), strict=False)


def _share_labels(record: CaseRecord, labels: dict[Any, Any]) -> None:
    """Replace the values that many cases repeat with their first instance in `labels`."""
    record.family_id = labels.setdefault(record.family_id, record.family_id)
    record.tags = labels.setdefault(record.tags, record.tags)
    record.check_types = labels.setdefault(record.check_types, record.check_types)
    if record.covers:
        record.covers = labels.setdefault(msgspec.json.encode(record.covers), record.covers)


def set_case_path(case: CaseRecord, path: str) -> None:
    """`path` has the form `cases/SUITE/...`."""
    case.suite, case.path = sys.intern(path.split("/", 2)[1]), path


class CaseIndex:
    def __init__(self, project: Project, reserved_count: int = 0) -> None:
        """`reserved_count` cases stay in the cache although `read_cases` will not be asked for them."""
        self._get_shard = cache(lambda shard: _Shard(project, f"cases-{shard:x}", reserved_count))

    def read_cases(self, tree: Tree, paths: Sequence[str]) -> tuple[list[CaseRecord], list[Finding]]:
        """The valid cases among `paths` and the errors of the others, each in no particular order."""
        paths_by_shard: list[list[str]] = [[] for _ in range(_SHARD_COUNT)]
        for path in paths:
            paths_by_shard[crc32(path.encode(errors="replace")) % _SHARD_COUNT].append(path)
        # Each process reads the shards in order, and holds the table of one at a time.
        sources = {
            shard: self._get_shard(shard).sources for shard in range(_SHARD_COUNT) if paths_by_shard[shard]
        }
        get_entries = lru_cache(2)(lambda shard: _read_entries(sources[shard]))
        batches = [(shard, batch) for shard in sources for batch in _split_evenly(paths_by_shard[shard])]
        cases, findings, labels = [], [], dict[Any, Any]()
        results = map_in_parallel(lambda batch: _scan_batch(tree, *batch, get_entries(batch[0])), batches)
        with closing(results):
            for shard, group in groupby(results, lambda result: result.shard):
                scanned = list(group)
                blob_ids = [blob_id for batch in scanned for blob_id in batch.blob_ids]
                segments = [batch.segment for batch in scanned if batch.segment]
                findings += [finding for batch in scanned for finding in batch.findings]
                used_ids = set(filter(None, blob_ids))
                entries = self._get_shard(shard).add_segments(get_entries(shard), segments, used_ids)
                for path, blob_id in zip(paths_by_shard[shard], blob_ids, strict=True):
                    if blob_id:
                        tree.record_blob_id(path, blob_id)
                        cases.append(case := _load_record(*entries[blob_id]))
                        set_case_path(case, path)
                        _share_labels(case, labels)
        return cases, findings
