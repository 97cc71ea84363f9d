"""Whether a file holds all of its recording. libsndfile reads what there is, without a word."""

import re
import struct
import zlib

import soundfile

from nnkit.data.audio_files import (
    CUT,
    MAX_STRAY_BYTES,
    TAGS,
    AudioError,
    AudioFile,
    cached_scan,
    damaged,
)
from nnkit.data.ffmpeg import stated_length

# FFmpeg's names for those of libsndfile's formats whose lengths it reads.
_DEMUXERS = {
    "WAV": "wav",
    "WAVEX": "wav",
    "RF64": "wav",
    "AIFF": "aiff",
    "AU": "au",
    "CAF": "caf",
    "NIST": "nistsphere",
}
# No library reports a cut of these, and no speech corpus comes in them.
_UNCHECKED = {"AVR", "MAT4", "MAT5", "MPC2K", "SDS", "VOC", "WVE", "XI"}
# How a file starts. An MP3's is its length frame, at whose count libsndfile stops.
_STARTS = {
    form: re.compile(start, re.DOTALL)
    for form, start in {
        "AIFF": rb"FORM....AIF[FC]",
        "CAF": rb"caff\0\x01\0\0desc",
        "FLAC": rb"fLaC[\0\x80]\0\0\x22",
        "MP3": rb"\0{7}(Info|Xing)\0{3}",
        "NIST": rb"NIST_1A\n",
        "OGG": rb"OggS\0\x02",
        "RF64": rb"RF64....WAVE",
        "WAV": rb"RIFF....WAVE",
        "WAVEX": rb"RIFF....WAVE",
    }.items()
}
_LONGEST_START, _FIRST_HEADER_BYTES, _SCANNED_BYTES = 14, 40, 1 << 20
_UNCOMPRESSED = ("PCM", "FLOAT", "DOUBLE", "ULAW", "ALAW")
# A program that writes to a pipe gives a size of about 2 or 4 GiB: sox's AIFF is the furthest off.
_PLACEHOLDERS = (range(0x7EFF0000, 0x80010000), range(0xFFFF0000, 0x100010000))
_OGG_PAGE = struct.Struct("<4sxBqII4xB")
_FIRST_PAGE, _LAST_PAGE = 2, 4
_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


def has_open_length(file: AudioFile, sound: soundfile.SoundFile) -> bool:
    """Whether it is a WAV file that was written as a stream, and libsndfile would stop early."""
    if sound.format not in ("WAV", "WAVEX") or (size := file.stated_size()) is None:
        return False
    # A header that knows the file's size was finished, so what follows its data is not audio.
    return size != file.size and (not sound.frames or (size < file.size and _is_open(size, False)))


def check_whole(file: AudioFile, sound: soundfile.SoundFile, piped: bool) -> None:
    """Compares a file with its header. A command's output is `piped`, and may claim any size."""
    if sound.format in _UNCHECKED:
        raise AudioError(
            f"is in {sound.format} format, in which a cut would go unseen; convert it to WAV or "
            "FLAC."
        )
    size, demuxer, audio_bytes = file.stated_size(), _DEMUXERS.get(sound.format), 0
    if size is not None and _is_open(size, piped):
        return
    # Where a codec works in blocks, the two libraries count a part of one differently.
    countable = size is None or sound.subtype.startswith(_UNCOMPRESSED)
    if demuxer and countable and (stated := stated_length(file, demuxer)):
        frames, audio_bytes = stated
        if frames > sound.frames and (sound.format == "RF64" or not _is_open(audio_bytes, piped)):
            raise AudioError(CUT)
    # The byte that pads a chunk to an even size is often left out.
    elif size is not None and size > file.size + file.size % 2:
        raise AudioError(CUT)
    least = max(audio_bytes, _FIRST_HEADER_BYTES)
    # A size that does not cover the header and the audio was never filled in.
    if size is not None and least < size:
        _check_rest(file, size)
    # `check_ogg` finds where an Ogg file ends.
    if sound.format in _STARTS and sound.format != "OGG":
        _check_single(file.after(max(size or 0, least)), sound.format)


def _is_open(size: int, piped: bool) -> bool:
    if piped:
        return size >= _PLACEHOLDERS[0].start
    return size >= 1 << 62 or any(size in each for each in _PLACEHOLDERS)


def _check_rest(file: AudioFile, end: int) -> None:
    """Tags, chunks and padding may follow the stated end, but not more audio."""
    rest = file.at(end, 1 << 20).strip(b"\0")
    # Quiet telephone audio is letters too, but no size that fits follows them.
    length = min(int.from_bytes(rest[4:8], order) for order in ("little", "big"))
    named = rest[:4].replace(b" ", b"").isalnum() and rest[:4] != file.at(0, 4)
    chunk = named and length <= file.size - end
    if len(rest) > MAX_STRAY_BYTES and not chunk and not rest.startswith(TAGS):
        raise AudioError(
            f"has {file.size - end:,} bytes more than its header says; it is unfinished, or "
            "several files joined. Write it again, or read it with 'sox --ignore-length'."
        )


@cached_scan
def _check_single(rest: AudioFile, form: str) -> None:
    """libsndfile would stop at a second file's header, or take it for samples."""
    for offset in range(0, rest.size, _SCANNED_BYTES):
        if _STARTS[form].search(rest.at(offset, _SCANNED_BYTES + _LONGEST_START)):
            raise AudioError(f"is several {form} files joined; split it, or join them with sox.")


@cached_scan
def check_ogg(file: AudioFile) -> int:
    """Ogg states no length, but numbers its pages and marks the last. Returns that one's frames."""
    offset, pages, ended, times = 0, 0, False, (0, 0)
    stream = None
    while len(head := file.at(offset, _OGG_PAGE.size + 255)) >= _OGG_PAGE.size:
        magic, flags, time, serial, number, parts = _OGG_PAGE.unpack_from(head)
        size = _OGG_PAGE.size + parts + sum(head[_OGG_PAGE.size :][:parts])
        if magic != b"OggS" or offset + size > file.size or (ended and flags & _FIRST_PAGE):
            break
        if stream is None:
            stream, pages = serial, number
        if serial == stream:
            # A decoder passes over a bad page, and so moves all the later audio forward.
            if number != pages or not _matches_checksum(file.at(offset, size)):
                raise damaged(file, offset)
            pages, ended = pages + 1, bool(flags & _LAST_PAGE)
            times = (times[1], time) if time > times[1] else times
        offset += size
    if not ended:
        raise AudioError("lacks the page that ends an Ogg stream; it is truncated or damaged.")
    _check_single(file.after(offset), "OGG")
    return times[1] - times[0]


def _matches_checksum(page: bytes) -> bool:
    """Ogg's CRC is zlib's with the bits in the other order, and neither end inverted."""
    content = (page[:22] + bytes(4) + page[26:]).translate(_REVERSED_BITS)
    checksum = zlib.crc32(content, 0xFFFFFFFF) ^ 0xFFFFFFFF
    return checksum.to_bytes(4, "big").translate(_REVERSED_BITS) == page[22:26]
