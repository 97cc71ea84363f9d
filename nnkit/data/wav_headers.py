"""WAV files that were written as a stream, and so claim to hold no samples."""

import io
import struct
from typing import IO, Any

_CHUNK = struct.Struct("<4sI")
_OPEN_LENGTH = b"\xff" * 4


def with_open_length(file: IO[bytes]) -> io.RawIOBase | None:
    """The file with its data size of 0 read as "to the end", or `None` if it needs no repair.

    libsndfile understands 0xFFFFFFFF, but takes 0 at its word.
    """
    size = file.seek(0, io.SEEK_END)
    file.seek(0)
    start = file.read(12)
    if (start[:4], start[8:]) != (b"RIFF", b"WAVE"):
        return None
    # A header that knows the file's size was finished, so what follows its data is not audio.
    if _CHUNK.unpack_from(start)[1] + _CHUNK.size == size:
        return None
    while len(header := file.read(_CHUNK.size)) == _CHUNK.size and header[:4].isascii():
        tag, length = _CHUNK.unpack(header)
        if tag == b"data":
            return None if length else _Patched(file, file.tell() - len(_OPEN_LENGTH))
        if not tag.strip(b"\0"):
            break
        file.seek(length + length % 2, io.SEEK_CUR)
    return None


class _Patched(io.RawIOBase):
    """Reads as `file` does, but for an open length at `offset`."""

    def __init__(self, file: IO[bytes], offset: int):
        self._file, self._offset = file, offset

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        start = self._offset - self._file.tell()
        content = bytearray(self._file.read(len(buffer)))
        for index in range(max(start, 0), min(start + len(_OPEN_LENGTH), len(content))):
            content[index] = _OPEN_LENGTH[index - start]
        buffer[: len(content)] = content
        return len(content)
