"""Reading slices of an open file on demand. Unlike a memory map, that adds nothing to resident memory."""

import os
import weakref

#: Windows has no `pread`, and cannot replace an open file.
CAN_READ_ON_DEMAND = hasattr(os, "pread")
#: For a read that continues the last one, and for any other, such as of a shuffled case.
_SEQUENTIAL_READ_BYTES, _RANDOM_READ_BYTES = 32 << 10, 2 << 10


class FileSource:
    """A `ByteSource` that owns `descriptor`. It stays valid if the file is replaced or deleted."""

    def __init__(self, descriptor: int, header_size: int = 0) -> None:
        self.descriptor, self._header_size = descriptor, header_size
        weakref.finalize(self, os.close, descriptor)
        #: The start, stop and content of the last read. One attribute, so that threads can share it.
        self._buffer = 0, 0, b""

    def __len__(self) -> int:
        return os.fstat(self.descriptor).st_size - self._header_size

    def __getitem__(self, span: slice) -> bytes:
        start, stop, data = self._buffer
        if span.start < start or span.stop > stop:
            is_sequential = start <= span.start < stop + _RANDOM_READ_BYTES
            start, size = span.start, span.stop - span.start
            read_size = max(size, _SEQUENTIAL_READ_BYTES if is_sequential else _RANDOM_READ_BYTES)
            data = os.pread(self.descriptor, read_size, self._header_size + start)
            if size > _SEQUENTIAL_READ_BYTES:
                return data
            self._buffer = start, start + len(data), data
        return data[span.start - start : span.stop - start]
