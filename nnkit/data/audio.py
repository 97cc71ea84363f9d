"""Reading recordings on Kaldi's scale."""

from pathlib import Path

import numpy as np
import soundfile
from jaxtyping import Float

from nnkit.errors import InputError

# Kaldi's features assume 16-bit sample values; unit-scale audio lowers each log-mel by 20.79.
INT16_SCALE = 32768
# Like Kaldi's extract-segments, forgive an end time that was rounded up.
MAX_OVERSHOOT_SECONDS = 0.5


def read_audio(
    path: str | Path, sample_rate: int, start: float = 0.0, end: float | None = None
) -> Float[np.ndarray, " samples"]:
    """Reads a mono recording, or the part from `start` to `end` seconds, in the range of int16.

    Raises:
        InputError: The file is missing, unreadable, empty, not mono or not at `sample_rate`.
    """
    path = Path(path)
    if not path.is_file():
        hint = "" if path.is_absolute() else f" (relative to {Path.cwd()})"
        raise InputError(f"{path}: no such file{hint}.")
    try:
        # The absolute path keeps a file named "-" from meaning standard input.
        with soundfile.SoundFile(path.absolute()) as audio:
            first, last = _sample_range(path, audio, sample_rate, start, end)
            audio.seek(first)
            samples = audio.read(last - first, dtype="float32")
    except soundfile.LibsndfileError as error:
        raise InputError(f"{path}: cannot be read as audio: {error.error_string}") from error
    except TypeError as error:
        raise InputError(f"{path}: headerless audio is not supported; use WAV or FLAC.") from error
    if not np.isfinite(samples).all():
        raise InputError(f"{path}: has samples that are NaN or infinite.")
    return samples * INT16_SCALE


def _sample_range(
    path: Path, audio: soundfile.SoundFile, sample_rate: int, start: float, end: float | None
) -> tuple[int, int]:
    if audio.samplerate != sample_rate:
        raise InputError(
            f"{path}: the sample rate is {audio.samplerate} Hz, expected {sample_rate} Hz."
        )
    if audio.channels != 1:
        raise InputError(f"{path}: has {audio.channels} channels, expected one.")
    if audio.frames == 0:
        raise InputError(f"{path}: has no samples, or a header that says so.")
    duration: float = audio.frames / sample_rate
    stop = duration if end is None else end
    if not 0 <= start < min(stop, duration) or stop > duration + MAX_OVERSHOOT_SECONDS:
        raise InputError(
            f"{path}: lasts {duration:g} s, so it has no part {start:g} to {stop:g} s."
        )
    return int(start * sample_rate + 0.5), min(int(stop * sample_rate + 0.5), audio.frames)
