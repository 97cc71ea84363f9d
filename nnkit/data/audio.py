"""Reading recordings on Kaldi's scale, whole or a block at a time."""

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO, BinaryIO, cast

import numpy as np
import soundfile
import soxr
from jaxtyping import Float

from nnkit.data.wav_headers import with_open_length
from nnkit.errors import InputError

Samples = Float[np.ndarray, " samples"]

# Kaldi's features assume 16-bit sample values; unit-scale audio lowers each log-mel by 20.79.
INT16_SCALE = 32768
# Like Kaldi's extract-segments, forgive an end time that was rounded up.
MAX_OVERSHOOT_SECONDS = 0.5
# What a header holds, at the least, when it was written to a pipe.
UNKNOWN_FRAMES = 1 << 40
UNKNOWN_WAV_BYTES = 0x7FFF0000
SAMPLES_PER_BLOCK = 1 << 16


class _Recording(soundfile.SoundFile):
    """soundfile seeks after every read of a seekable file, which disturbs the MP3 decoder."""

    def seekable(self) -> bool:
        return False

    def skip_towards(self, frame: int) -> int:
        """Returns the position reached. Telephone codecs such as GSM cannot seek."""
        return self.seek(frame) if frame and super().seekable() else 0


def read_audio(
    path: str | Path,
    sample_rate: int,
    start: float = 0.0,
    end: float | None = None,
    *,
    channel: int | None = None,
    resample: bool = False,
) -> Samples:
    """Reads a recording, or the part from `start` to `end` seconds, in the range of int16.

    Args:
        channel: Which to take, counted from 0. Without it, the recording must be mono.
        resample: Convert another rate to `sample_rate`, instead of refusing it.

    Raises:
        InputError: The file is missing, unreadable, cut or empty, or its channels or rate differ.
    """
    blocks = audio_blocks(Path(path), path, sample_rate, start, end, channel, resample)
    return np.concatenate([np.empty(0, np.float32), *blocks])


def audio_blocks(
    file: Path | IO[bytes],
    name: str | Path,
    sample_rate: int,
    start: float,
    end: float | None,
    channel: int | None,
    resample: bool,
) -> Iterator[Samples]:
    """Like `read_audio`, in blocks, and for an open file too. Errors call it `name`."""
    try:
        with ExitStack() as stack:
            audio = _open(file, name, stack)
            _check_layout(name, audio, sample_rate, channel, resample)
            blocks = _read(name, audio, *_sample_range(name, audio, start, end), channel or 0)
            if audio.samplerate != sample_rate:
                blocks = _resampled(blocks, audio.samplerate, sample_rate)
            yield from blocks
    except soundfile.LibsndfileError as error:
        raise InputError(
            f"{name}: cannot be read as audio: {error.error_string.rstrip('.')}. "
            "Expected a whole WAV or FLAC file."
        ) from error
    except OSError as error:
        raise InputError(f"{name}: {error.strerror}.") from error


def _open(file: Path | IO[bytes], name: str | Path, stack: ExitStack) -> _Recording:
    if isinstance(file, Path):
        if not file.exists():
            hint = "" if file.is_absolute() else f" (relative to {Path.cwd()})"
            raise InputError(f"{name}: no such file{hint}.")
        if not file.is_file():
            raise InputError(f"{name}: is not a regular file; expected a WAV or FLAC file.")
        if file.suffix.lower() == ".raw":
            raise InputError(f"{name}: headerless audio is not supported; use WAV or FLAC.")
        # The absolute path keeps a file named "-" from meaning standard input, and as bytes it
        # need not be text in this locale.
        source, file = os.fsencode(file.absolute()), stack.enter_context(file.open("rb"))
    else:
        source = file
    repaired = with_open_length(file)
    file.seek(0)
    return stack.enter_context(_Recording(cast(BinaryIO, repaired or source), "r"))


def _check_layout(
    name: str | Path,
    audio: _Recording,
    sample_rate: int,
    channel: int | None,
    resample: bool,
) -> None:
    faults, keys, options = [], [], []
    if audio.samplerate != sample_rate and not resample:
        faults.append(f"the sample rate is {audio.samplerate} Hz, expected {sample_rate} Hz")
        keys.append("features.resample: true")
        options.append("--resample")
    if channel is None and audio.channels > 1:
        faults.append(f"has {audio.channels} channels, expected one")
    elif channel is not None and not 0 <= channel < audio.channels:
        faults.append(f"has no channel {channel}, only {audio.channels} counted from 0")
    if len(faults) > len(keys):
        keys.append("features.channel: 0")
        options.append("--channel 0")
    if faults:
        raise InputError(
            f"{name}: {', and it '.join(faults)}. To train, set {' and '.join(keys)}; "
            f"to decode, pass {' '.join(options)}."
        )


def _sample_range(
    name: str | Path, audio: _Recording, start: float, end: float | None
) -> tuple[int, int]:
    if audio.frames == 0:
        raise InputError(f"{name}: has no samples.")
    if audio.frames >= UNKNOWN_FRAMES:
        raise InputError(f"{name}: its header gives no length; encode it again, to a file.")
    # libsndfile reads what there is of a cut WAV, and says so only in its log.
    cut = re.search(r"^data : (\d+) \(should be (\d+)\)", audio.extra_info, re.MULTILINE)
    if cut and int(cut[2]) + 1 < int(cut[1]) < UNKNOWN_WAV_BYTES:
        raise InputError(f"{name}: is shorter than its header says; it may be truncated.")
    rate: int = audio.samplerate
    duration: float = audio.frames / rate
    stop = duration if end is None else end
    if not 0 <= start < min(stop, duration) or stop > duration + MAX_OVERSHOOT_SECONDS:
        raise InputError(
            f"{name}: lasts {duration:g} s, so it has no part {start:g} to {stop:g} s."
        )
    return int(start * rate + 0.5), min(int(stop * rate + 0.5), audio.frames)


def _read(
    name: str | Path, audio: _Recording, first: int, last: int, channel: int
) -> Iterator[Samples]:
    position = audio.skip_towards(first)
    while position < last:
        block = audio.read(min(SAMPLES_PER_BLOCK, last - position), "float32", always_2d=True)
        if not len(block):
            break
        samples = block[max(first - position, 0) :, channel]
        if not np.isfinite(samples).all():
            raise InputError(f"{name}: has samples that are NaN or infinite.")
        position += len(block)
        yield samples * INT16_SCALE
    if position < last - MAX_OVERSHOOT_SECONDS * audio.samplerate:
        raise InputError(f"{name}: is shorter than its header says; it may be truncated.")


def _resampled(blocks: Iterator[Samples], rate: int, new_rate: int) -> Iterator[Samples]:
    resampler = soxr.ResampleStream(rate, new_rate, 1)
    for block in blocks:
        yield resampler.resample_chunk(block)
    yield resampler.resample_chunk(np.empty(0, np.float32), last=True)
