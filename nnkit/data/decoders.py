"""Which library decodes a recording: libsndfile, or FFmpeg where that would guess the length."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import IO

import numpy as np
import soundfile
from av.error import FFmpegError
from jaxtyping import Float

from nnkit.data.audio_files import CUT, AudioError, AudioFile
from nnkit.data.ffmpeg import FRAME_SYNC, PacketDecoder
from nnkit.data.truncation import check_ogg, check_whole, has_open_length

LONGEST_OGG_PACKET = 8192


class _Sound(soundfile.SoundFile):
    """libsndfile's decoder, with the interface of `PacketDecoder`.

    Attributes:
        unseekable_frames: How many at the end can only be reached by reading up to them.
    """

    unseekable_frames = 0

    def seekable(self) -> bool:
        """Or soundfile would seek after every read."""
        return False

    def blocks_of(
        self, first: int, last: int, size: int
    ) -> Iterator[Float[np.ndarray, "frames channels"]]:
        """Yields frames `first` to `last`, up to `size` at a time, in the range -1 to 1."""
        position = 0
        if self.format in ("FLAC", "MP3") and last < self.frames:
            # Its length is the header's, so only its last frame shows that it is whole.
            self.seek(self.frames - 1)
            self._take(1)
            position = self.seek(first)
        # Telephone codecs such as GSM cannot seek.
        elif (target := min(first, self.frames - self.unseekable_frames)) > 0:
            position = self.seek(target) if super().seekable() else 0
        while position < last:
            block = self._take(min(size, last - position))
            yield block[max(first - position, 0) :]
            position += len(block)

    def _take(self, count: int) -> Float[np.ndarray, "frames channels"]:
        if not len(block := self.read(count, "float32", always_2d=True)):
            raise AudioError(CUT)
        return block


Decoder = _Sound | PacketDecoder


@contextmanager
def open_decoder(content: AudioFile, source: Path | IO[bytes]) -> Iterator[Decoder]:
    """Checks that `content` is whole. It came from `source`: a path, or a command's output."""
    try:
        with ExitStack() as stack:
            yield _choose(content, source, stack)
    except (soundfile.LibsndfileError, FFmpegError) as error:
        cause = error.strerror if isinstance(error, FFmpegError) else error.error_string
        raise AudioError(
            f"cannot be read as audio: {str(cause).rstrip('.')}. "
            "It is truncated, damaged or of an unknown format; expected one such as WAV or FLAC."
        ) from error


def _choose(content: AudioFile, source: Path | IO[bytes], stack: ExitStack) -> Decoder:
    file = content.without_tags()

    def packets(mpeg: bool) -> PacketDecoder:
        return stack.enter_context(closing(PacketDecoder(file, mpeg=mpeg)))

    # FFmpeg cannot read MP3's "free format", whose bit rate is unstated but constant.
    if (is_mpeg := file.at(0, 2) >= FRAME_SYNC) and file.at(2, 1) >= b"\x10":
        return packets(mpeg=True)
    try:
        # libsndfile closes a descriptor if it cannot read the file.
        sound = stack.enter_context(_Sound(os.dup(file.descriptor())))
    except soundfile.LibsndfileError:
        # An MP3 has no header of its own, and may have padding before its first frame.
        if file is content and not str(source).lower().endswith(".mp3"):
            raise
        file = file.without_padding()
        return packets(mpeg=True)
    with file.keeping_position():
        if has_open_length(file, sound):
            return packets(mpeg=False)
        if is_mpeg or sound.format != "MP3":
            check_whole(file, sound, piped=not isinstance(source, Path))
        if sound.format == "OGG":
            # libsndfile lands on the wrong sample when it seeks in the last page.
            sound.unseekable_frames = check_ogg(file) + LONGEST_OGG_PACKET
    return packets(mpeg=True) if sound.subtype.startswith("MPEG") and not is_mpeg else sound
