"""Reading recordings on Kaldi's scale, whole or a block at a time."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO, TYPE_CHECKING

import numpy as np
from jaxtyping import Float

from nnkit._core.errors import InputError
from nnkit._core.files import note_input
from nnkit.data.audio_files import AudioError, AudioFile, archive_entry, split_entry

if TYPE_CHECKING:
    from nnkit.data.decoders import Decoder

Samples = Float[np.ndarray, " samples"]

# Kaldi's features assume 16-bit sample values; unit-scale audio lowers each log-mel by 20.79.
INT16_SCALE = 32768
# Like Kaldi's extract-segments, forgive an end time that was rounded up.
MAX_OVERSHOOT_SECONDS = 0.5
# What a header holds, at the least, when it was written to a pipe.
UNKNOWN_FRAMES = 1 << 40
SAMPLES_PER_BLOCK = 1 << 16
MAX_UPSAMPLING = 64
MAX_DOWNSAMPLING = 1024
# Compressed silence can turn kilobytes into gigabytes. Speech at 6 kbit/s has 64 samples a byte.
MAX_SAMPLES_PER_BYTE = 256
ALWAYS_ALLOWED_SAMPLES = 1 << 27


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
        path: An audio file, or `archive:offset` for a WAV file inside a Kaldi archive.
        sample_rate: The rate of the result, in Hz.
        start: Where the part starts, in seconds.
        end: Where it ends, in seconds. By default it ends with the recording.
        channel: Which to take, counted from 0. Without it, the recording must be mono.
        resample: Convert another rate to `sample_rate`, instead of refusing it.

    Returns:
        The samples of one channel, as float32.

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
    from nnkit.data.decoders import open_decoder

    try:
        with ExitStack() as stack:
            content = _content(file, stack)
            audio = stack.enter_context(open_decoder(content, file))
            _check_layout(audio, sample_rate, channel, resample)
            first, last = _sample_range(audio, start, end)
            _check_size(content, audio, last - first, sample_rate)
            # Neither many channels nor a higher rate may make a block large.
            growth = max(audio.channels // 8, sample_rate // audio.samplerate, 1)
            blocks = audio.blocks_of(first, last, SAMPLES_PER_BLOCK // growth)
            samples = (_scaled(block[:, channel or 0]) for block in blocks)
            if audio.samplerate != sample_rate:
                samples = _resampled(samples, audio.samplerate, sample_rate)
            yield from samples
    except AudioError as error:
        raise InputError(f"{name}: {error}") from error
    except OSError as error:
        raise InputError(f"{name}: {error.strerror}.") from error


def _content(source: Path | IO[bytes], stack: ExitStack) -> AudioFile:
    if not isinstance(source, Path):
        return AudioFile(source)
    path, offset = split_entry(source)
    if not path.exists():
        hint = "" if path.is_absolute() else f" (relative to {Path.cwd()})"
        raise AudioError(f"no such file{hint}.")
    if not path.is_file():
        raise AudioError("is not a regular file; expected a WAV or FLAC file.")
    if path.suffix.lower() == ".raw":
        raise AudioError("headerless audio is not supported; use WAV or FLAC.")
    note_input(path)
    file = stack.enter_context(path.open("rb", buffering=0))
    return AudioFile(file) if offset is None else archive_entry(file, offset)


def _check_layout(audio: "Decoder", sample_rate: int, channel: int | None, resample: bool) -> None:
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
        raise AudioError(
            f"{', and it '.join(faults)}. To train, set {' and '.join(keys)}; "
            f"to decode, pass {' '.join(options)}."
        )


def _sample_range(audio: "Decoder", start: float, end: float | None) -> tuple[int, int]:
    if audio.frames == 0:
        raise AudioError("has no samples.")
    if audio.frames >= UNKNOWN_FRAMES:
        raise AudioError("its header gives no length; encode it again, to a file.")
    rate: int = audio.samplerate
    duration: float = audio.frames / rate
    stop = duration if end is None else end
    if not 0 <= start < min(stop, duration) or stop > duration + MAX_OVERSHOOT_SECONDS:
        raise AudioError(f"lasts {duration:g} s, so it has no part {start:g} to {stop:g} s.")
    return int(start * rate + 0.5), min(int(stop * rate + 0.5), audio.frames)


def _check_size(file: AudioFile, audio: "Decoder", frames: int, sample_rate: int) -> None:
    ratio = sample_rate / audio.samplerate
    if not 1 / MAX_DOWNSAMPLING <= ratio <= MAX_UPSAMPLING:
        raise AudioError(
            f"the sample rate is {audio.samplerate} Hz, too far from {sample_rate} Hz: the limit "
            f"is {MAX_UPSAMPLING} times up or {MAX_DOWNSAMPLING:,} times down. Check its header."
        )
    samples = round(frames * max(ratio, 1))
    if samples > max(ALWAYS_ALLOWED_SAMPLES, MAX_SAMPLES_PER_BYTE * file.size):
        raise AudioError(
            f"its {file.size:,} bytes would give {samples:,} samples, over the limit of "
            f"{MAX_SAMPLES_PER_BYTE} a byte. Check its header, or read it in segments."
        )


def _scaled(samples: Samples) -> Samples:
    with np.errstate(over="ignore"):
        samples = samples * INT16_SCALE
    if not np.isfinite(samples).all():
        raise AudioError("has samples that are NaN or infinite.")
    return samples


def _resampled(blocks: Iterator[Samples], rate: int, new_rate: int) -> Iterator[Samples]:
    import soxr

    resampler = soxr.ResampleStream(rate, new_rate, 1)
    for block in blocks:
        yield resampler.resample_chunk(block)
    yield resampler.resample_chunk(np.empty(0, np.float32), last=True)
