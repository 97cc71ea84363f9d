"""FFmpeg, through PyAV, for what libsndfile gets wrong: headers' lengths, and audio without one.

It is always told the format, so it never takes a file's content for a playlist.
"""

from array import array
from bisect import bisect_right
from collections.abc import Iterator
from typing import NamedTuple, cast

import av
import numpy as np
from av.container import InputContainer
from av.error import FFmpegError
from jaxtyping import Float

from nnkit.data.audio_files import (
    CUT,
    MAX_STRAY_BYTES,
    TAGS,
    AudioError,
    AudioFile,
    cached_scan,
    damaged,
)

# No real file is this long, so FFmpeg does not shorten a header's length to fit it.
ENDLESS_BYTES = 1 << 42
# An MP3 frame may keep its data in earlier ones, and overlaps the two before it.
LEAD_IN_BYTES = 4096
LEAD_IN_PACKETS = 2
# The most that an MP3's length frame can say was added to the end, in samples.
MAX_PADDING = 4095
FRAME_SYNC = b"\xff\xe0"
_HEADER_ONLY = {"probesize": "32", "analyzeduration": "1", "max_probe_packets": "0"}


def _open(file: AudioFile, size: int, demuxer: str, **options: str) -> InputContainer:
    """Opens the file as though it had `size` bytes. FFmpeg may reach nothing but its descriptor."""
    options |= _HEADER_ONLY | {"protocol_whitelist": "subfile,fd", "fd": str(file.descriptor())}
    source = f"subfile,,start,{file.start},end,{file.start + size},,:fd:"
    container = av.open(source, "r", format=demuxer, container_options=options)
    codec = container.streams.audio[0].codec_context if container.streams.audio else None
    if codec is None or not codec.sample_rate:
        container.close()
        raise AudioError("cannot be read as audio: its encoding is unknown.")
    return container


def _samples(stream: av.AudioStream, ticks: int | None) -> int:
    return round((ticks or 0) * (stream.time_base or 0) * stream.codec_context.sample_rate)


def stated_length(file: AudioFile, demuxer: str) -> tuple[int, int] | None:
    """The frames that a header promises, and their size in bytes, if it promises any."""
    try:
        with _open(file, ENDLESS_BYTES, demuxer) as container:
            stream = container.streams.audio[0]
            codec = stream.codec_context
            # A CAF file's length is in `frames`, unless it is compressed.
            frames = min(_samples(stream, stream.duration), stream.frames or ENDLESS_BYTES)
            size = frames * (codec.bit_rate or 0) // (8 * codec.sample_rate)
    except (FFmpegError, AudioError):
        return None
    return (frames, size) if max(frames, size) < ENDLESS_BYTES >> 5 else None


class _Index(NamedTuple):
    """Where each packet starts, and the last one ends, in bytes and in samples.

    Attributes:
        tags: The packets that hold no audio, between MP3 files that were joined.
        delay: The samples that an encoder put before the recording's first.
    """

    offsets: "array[int]"
    times: "array[int]"
    tags: frozenset[int]
    delay: int
    frames: int


class PacketDecoder:
    """Decodes MPEG audio, or a WAV file to its end. Counting the packets gives the length."""

    def __init__(self, file: AudioFile, *, mpeg: bool):
        self._file, self._mpeg = file, mpeg
        self._index = _index_mpeg(file) if mpeg else _index_wav(file)
        self._container = _open(file, file.size, "mp3" if mpeg else "wav")
        codec = self._container.streams.audio[0].codec_context
        self.samplerate, self.channels = codec.sample_rate, codec.layout.nb_channels
        self.frames = self._index.frames
        # It decodes every layer. FFmpeg's choice for layer 2 rounds to 16 bits.
        self._codec = av.AudioCodecContext.create("mp3float", "r") if mpeg else codec

    def close(self) -> None:
        self._container.close()

    def blocks_of(
        self, first: int, last: int, size: int
    ) -> Iterator[Float[np.ndarray, "frames channels"]]:
        """Yields frames `first` to `last`, about `size` at a time, in the range -1 to 1."""
        offsets, times, _, delay, _ = self._index
        first, last = first + delay, last + delay
        wanted = bisect_right(times, first) - 1
        lead_in = offsets[max(wanted - LEAD_IN_PACKETS, 0)] - LEAD_IN_BYTES
        start = max(bisect_right(offsets, lead_in) - 1, 0) if self._mpeg else wanted
        while times[start] < last:
            stop = min(bisect_right(times, min(times[start] + size, last - 1)), len(times) - 1)
            block = np.concatenate([self._decoded(packet) for packet in range(start, stop)])
            yield block[max(first - times[start], 0) : last - times[start]]
            start = stop

    def _decoded(self, packet: int) -> Float[np.ndarray, "frames channels"]:
        offsets, times, tags, _, _ = self._index
        count = times[packet + 1] - times[packet]
        if packet in tags:
            return np.zeros((count, self.channels), np.float32)
        content = self._file.at(offsets[packet], offsets[packet + 1] - offsets[packet])
        try:
            frames = cast(list[av.AudioFrame], self._codec.decode(av.Packet(content)))
        except FFmpegError:
            raise damaged(self._file, offsets[packet]) from None
        layout = self.samplerate, self.channels
        if any((frame.sample_rate, frame.layout.nb_channels) != layout for frame in frames):
            raise AudioError("changes its sample rate or channels part of the way through.")
        if sum(frame.samples for frame in frames) != count:
            raise damaged(self._file, offsets[packet])
        blocks = [_unit_scaled(frame, self.channels) for frame in frames]
        return blocks[0] if len(blocks) == 1 else np.concatenate(blocks)


def _unit_scaled(frame: av.AudioFrame, channels: int) -> Float[np.ndarray, "frames channels"]:
    values = frame.to_ndarray()
    values = values.T if frame.format.is_planar else values.reshape(-1, channels)
    if values.dtype.kind == "f":
        return values.astype(np.float32, copy=False)
    scaled = values.astype(np.float32) / (1 << 8 * values.itemsize - 1)
    return scaled - 1 if values.dtype.kind == "u" else scaled


@cached_scan
def _index_wav(file: AudioFile) -> _Index:
    offsets, times, end = array("q"), array("q", [0]), 0
    with _open(file, file.size, "wav", ignore_length="1", max_size="32768") as container:
        for packet in container.demux(audio=0):
            if packet.duration and packet.pos is not None:
                offsets.append(packet.pos)
                times.append(times[-1] + packet.duration)
                end = packet.pos + packet.size
    offsets.append(end)
    return _Index(offsets, times, frozenset(), 0, times[-1])


@cached_scan
def _index_mpeg(file: AudioFile) -> _Index:
    offsets, strays, end = array("q"), [], 0
    with _open(file, file.size, "mp3") as container:
        stream = container.streams.audio[0]
        delay, step = _samples(stream, stream.start_time), stream.codec_context.frame_size
        for packet in (each for each in container.demux(audio=0) if each.size):
            # Bytes that are no frame come at the start of a packet.
            if bytes(memoryview(packet)[:2]).ljust(2, b"\xff") < FRAME_SYNC:
                strays.append(len(offsets))
            offsets.append(end if offsets else packet.pos or 0)
            end = offsets[-1] + packet.size
    offsets.append(end)
    while strays and strays[-1] == len(offsets) - 2:
        del strays[-1], offsets[-1]
    if len(offsets) < 2:
        raise AudioError("has no samples.")
    tags, frames = frozenset(strays), (len(offsets) - 1) * step - delay
    stated = _length_frame(file, offsets[min(3, len(offsets) - 1)])
    # Some encoders count the length frame itself.
    if frames + step < stated:
        raise AudioError(CUT)
    _check_frames(file, offsets, tags)
    # More than padding is left over if files were joined, and then the length is the first one's.
    if stated and frames - stated <= MAX_PADDING:
        frames = min(frames, stated)
    times = array("q", range(0, len(offsets) * step, step))
    return _Index(offsets, times, tags, delay, max(frames, 0))


def _length_frame(file: AudioFile, size: int) -> int:
    """The length in an MP3's first `size` bytes, or 0. A mere estimate changes with the size."""
    lengths = []
    for each in size, size - 1:
        with _open(file, each, "mp3") as container:
            stream = container.streams.audio[0]
            lengths.append((stream.duration, _samples(stream, stream.duration)))
    return lengths[0][1] if lengths[0] == lengths[1] else 0


def _check_frames(file: AudioFile, offsets: "array[int]", strays: frozenset[int]) -> None:
    """Only tags may come between frames, and the last frame must be complete."""
    for packet in sorted(strays):
        if packet - 1 not in strays and not file.at(offsets[packet], 16).startswith(TAGS):
            raise damaged(file, offsets[packet])
    # A parser holds back a frame until it has all of it.
    parser = av.CodecContext.create("mp3", "r")
    if not parser.parse(file.at(offsets[-2], offsets[-1] - offsets[-2])):
        raise AudioError("ends inside a frame; it may be truncated.")
    rest = file.at(offsets[-1], 2 * MAX_STRAY_BYTES).strip(b"\0")
    if len(rest) > MAX_STRAY_BYTES and not rest.startswith(TAGS):
        raise damaged(file, offsets[-1])
