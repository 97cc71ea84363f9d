"""Reading recordings on Kaldi's scale."""

import re
from pathlib import Path
from typing import BinaryIO

import numpy as np
import soundfile
from jaxtyping import Float

from nnkit.errors import InputError

# Kaldi's features assume 16-bit sample values; unit-scale audio lowers each log-mel by 20.79.
INT16_SCALE = 32768
# Like Kaldi's extract-segments, forgive an end time that was rounded up.
MAX_OVERSHOOT_SECONDS = 0.5
# What a header holds, at the least, when it was written to a pipe.
UNKNOWN_FRAMES = 1 << 40
UNKNOWN_WAV_BYTES = 0x7FFF0000


def read_audio(
    path: str | Path, sample_rate: int, start: float = 0.0, end: float | None = None
) -> Float[np.ndarray, " samples"]:
    """Reads a mono recording, or the part from `start` to `end` seconds, in the range of int16.

    Raises:
        InputError: The file is missing, unreadable, cut, empty, not mono or not at `sample_rate`.
    """
    path = Path(path)
    if not path.is_file():
        hint = "" if path.is_absolute() else f" (relative to {Path.cwd()})"
        raise InputError(f"{path}: no such file{hint}.")
    # The absolute path keeps a file named "-" from meaning standard input.
    return decode_audio(path.absolute(), path, sample_rate, start, end)


def decode_audio(
    file: Path | BinaryIO, path: str | Path, sample_rate: int, start: float, end: float | None
) -> Float[np.ndarray, " samples"]:
    """Like `read_audio`, for a file that may be in memory. Errors call it `path`."""
    try:
        with soundfile.SoundFile(file) as audio:
            first, last = _sample_range(path, audio, sample_rate, start, end)
            # Telephone codecs such as GSM cannot seek.
            position = audio.seek(first) if audio.seekable() else 0
            samples = audio.read(last - position, dtype="float32")[first - position :]
    except soundfile.LibsndfileError as error:
        raise InputError(f"{path}: cannot be read as audio: {error.error_string}") from error
    except TypeError as error:
        raise InputError(f"{path}: headerless audio is not supported; use WAV or FLAC.") from error
    if len(samples) < last - first - MAX_OVERSHOOT_SECONDS * sample_rate:
        raise InputError(f"{path}: is shorter than its header says; it may be truncated.")
    if not np.isfinite(samples).all():
        raise InputError(f"{path}: has samples that are NaN or infinite.")
    return samples * INT16_SCALE


def _sample_range(
    path: str | Path, audio: soundfile.SoundFile, sample_rate: int, start: float, end: float | None
) -> tuple[int, int]:
    if audio.samplerate != sample_rate:
        raise InputError(
            f"{path}: the sample rate is {audio.samplerate} Hz, expected {sample_rate} Hz."
        )
    if audio.channels != 1:
        raise InputError(f"{path}: has {audio.channels} channels, expected one.")
    if audio.frames == 0:
        raise InputError(f"{path}: has no samples, or a header that says so.")
    if audio.frames >= UNKNOWN_FRAMES:
        raise InputError(f"{path}: its header gives no length; encode it again, to a file.")
    # libsndfile reads what there is of a cut WAV, and says so only in its log.
    cut = re.search(r"^data : (\d+) \(should be (\d+)\)", audio.extra_info, re.MULTILINE)
    if cut and int(cut[2]) + 1 < int(cut[1]) < UNKNOWN_WAV_BYTES:
        raise InputError(f"{path}: is shorter than its header says; it may be truncated.")
    duration: float = audio.frames / sample_rate
    stop = duration if end is None else end
    if not 0 <= start < min(stop, duration) or stop > duration + MAX_OVERSHOOT_SECONDS:
        raise InputError(
            f"{path}: lasts {duration:g} s, so it has no part {start:g} to {stop:g} s."
        )
    return int(start * sample_rate + 0.5), min(int(stop * sample_rate + 0.5), audio.frames)
