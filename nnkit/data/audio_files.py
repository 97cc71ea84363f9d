"""The bytes of one recording: a file, a command's output, or an entry of a Kaldi archive."""

import os
import struct
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, wraps
from pathlib import Path
from typing import IO, TypeVar

from nnkit.tables.source import locate, split_offset

T = TypeVar("T")

# Scanning a smaller file again costs little.
MIN_CACHED_BYTES = 1 << 20
MAX_CACHED_FILES = 16
MAX_PADDING_BYTES = 1 << 20
# What may follow the audio: a few bytes of anything, or a tag of any size.
MAX_STRAY_BYTES = 4096
TAGS = (b"ID3", b"TAG", b"APETAGEX", b"LYRICSBEGIN")
CUT = "is shorter than its header says; it may be truncated."
# By a file's first bytes: the fields that add up to its size, and how many bytes they leave out.
_STATED_SIZES = {
    b"RIFF": ("<4xI", 8),
    b"RIFX": (">4xI", 8),
    b"FORM": (">4xI", 8),
    b"riff": ("<16xQ", 0),
    b".snd": (">4xII", 0),
    b"dns.": ("<4xII", 0),
}


class AudioError(Exception):
    """What is wrong with a recording. `audio_blocks` adds the recording's name."""


class AudioFile:
    """A view of `size` bytes of an open file, from byte `start`.

    Libraries are given its descriptor. They could take a name for a URL, and would swallow a
    Ctrl-C that came while they were calling a Python file object.
    """

    def __init__(self, file: IO[bytes], start: int = 0, size: int | None = None):
        status = os.fstat(file.fileno())
        rest = max(status.st_size - start, 0)
        self.file, self.start, self.size = file, start, rest if size is None else min(size, rest)
        self._identity = status.st_dev, status.st_ino, status.st_ctime_ns, start, self.size

    def __eq__(self, other: object) -> bool:
        return isinstance(other, AudioFile) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def descriptor(self, offset: int = 0) -> int:
        """The descriptor, moved to this byte of the view. All who have it share its position."""
        os.lseek(self.file.fileno(), self.start + offset, os.SEEK_SET)
        return self.file.fileno()

    def at(self, offset: int, count: int) -> bytes:
        """Up to `count` bytes."""
        count = min(count, self.size - offset)
        return os.read(self.descriptor(offset), count) if count > 0 else b""

    @contextmanager
    def keeping_position(self) -> Iterator[None]:
        """For looking at the file while libsndfile has it open."""
        position = os.lseek(self.file.fileno(), 0, os.SEEK_CUR)
        yield
        os.lseek(self.file.fileno(), position, os.SEEK_SET)

    def stated_size(self) -> int | None:
        """The size that a WAV, W64, AIFF or AU file gives itself, in bytes."""
        head = self.at(0, 24)
        if len(head) < 24 or head[:4] not in _STATED_SIZES:
            return None
        layout, uncounted = _STATED_SIZES[head[:4]]
        return sum(struct.unpack_from(layout, head)) + uncounted

    def without_tags(self) -> "AudioFile":
        """What follows any ID3 tags, which taggers put before every kind of audio."""
        skipped = 0
        while len(head := self.at(skipped, 10)) == 10 and head.startswith(b"ID3"):
            length = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(head[:5:-1]))
            skipped += length + (20 if head[5] & 0x10 else 10)
        if skipped > self.size:
            raise AudioError("ends inside its ID3 tag; it may be truncated.")
        return self.after(skipped)

    def without_padding(self) -> "AudioFile":
        head = self.at(0, MAX_PADDING_BYTES)
        return self.after(len(head) - len(head.lstrip(b"\0")))

    def after(self, count: int) -> "AudioFile":
        count = min(count, self.size)
        return AudioFile(self.file, self.start + count, self.size - count) if count else self


def damaged(file: AudioFile, offset: int) -> AudioError:
    return AudioError(
        f"is damaged at byte {file.start + offset:,}; restore it, or encode it again."
    )


def cached_scan(scan: Callable[..., T]) -> Callable[..., T]:
    """Makes the segments of a long recording share one scan of it."""
    cached = lru_cache(MAX_CACHED_FILES)(scan)

    @wraps(scan)
    def cached_if_large(file: AudioFile, *arguments: Hashable) -> T:
        return (scan if file.size < MIN_CACHED_BYTES else cached)(file, *arguments)

    return cached_if_large


def split_entry(path: Path) -> tuple[Path, int | None]:
    """The archive and the offset of `archive:offset`, unless a file has that very name."""
    archive, offset = split_offset(str(path))
    # Unlike `Path.exists`, this takes a name that is too long.
    if archive == str(path) or os.path.exists(path):  # noqa: PTH110
        return path, None
    return Path(archive), offset


def locate_audio(path: Path, search: Sequence[Path]) -> Path:
    """Tries a file, or `archive:offset`, in the working directory, and then under `search`."""
    if path.is_absolute():
        return path
    archive, offset = split_entry(found := locate(path, search))
    return found if offset is None else Path(f"{locate(archive, search)}:{offset}")


def archive_entry(file: IO[bytes], offset: int) -> AudioFile:
    """The WAV file that starts at `offset`. Only its own header says where it ends."""
    rest = AudioFile(file, offset)
    if not rest.size:
        raise AudioError("the archive ends before that offset; it may be truncated.")
    if rest.at(8, 4) != b"WAVE" or (size := rest.stated_size()) is None:
        raise AudioError(
            "no WAV file starts at that offset; use the script that was written with the archive."
        )
    if size > rest.size + 1:
        raise AudioError("the archive is shorter than this entry says; it may be truncated.")
    return AudioFile(file, offset, size)
