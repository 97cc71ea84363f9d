"""Kaldi's log-mel filterbanks and MFCCs."""

from collections.abc import Iterable, Iterator
from typing import Any, Literal, Self

import numpy as np
import pydantic
from jaxtyping import Float

from nnkit._core.settings import Settings
from nnkit.data.audio import SAMPLES_PER_BLOCK, Samples
from nnkit.data.cmvn import NO_CMVN, CmvnConfig

Features = Float[np.ndarray, "frames features"]
_TABLE_SETTINGS = {"table_dimension", "cmvn"}
_CONVERSIONS = {"channel": None, "resample": False}
# What `none` gives, which any kind may have.
_NOTHING = None, NO_CMVN


class FeatureConfig(Settings):
    """Says which features a model takes, with Kaldi's options and defaults.

    There is no dither, so features are repeatable.

    Attributes:
        kind: "fbank" for log-mel filterbanks, or "mfcc". With "table", features are read from
            feats.scp, and only `dimension` and `cmvn` apply.
        sample_rate: That of the audio, in Hz.
        frame_length_ms: The length of a frame's window, in milliseconds.
        frame_shift_ms: The time from one frame to the next, in milliseconds.
        mel_bins: The number of triangular filters.
        low_frequency: The lower edge of the first filter, in Hz.
        high_frequency: The upper edge of the last, in Hz. Zero or less counts down from the
            Nyquist frequency.
        cepstra: How many coefficients an MFCC keeps.
        use_energy: Put log energy in an MFCC's first column, or before a filterbank's. By default
            MFCCs do and filterbanks do not.
        snip_edges: Makes only the frames whose windows fit in the audio. If false, the audio is
            reflected at its ends, and there is a frame for each shift.
        channel: Which of a recording's channels to take, from 0. Without it, audio must be mono.
        resample: Convert audio at another rate to `sample_rate`, instead of refusing it.
        table_dimension: The number of columns in feats.scp, for the kind "table". It is given as
            `dimension`.
        cmvn: How stored features are normalised, for the kind "table".
    """

    model_config = pydantic.ConfigDict(populate_by_name=True)

    kind: Literal["fbank", "mfcc", "table"] = "fbank"
    sample_rate: int = pydantic.Field(default=16000, ge=1000, le=384000)
    frame_length_ms: float = pydantic.Field(default=25.0, ge=2, le=1000)
    frame_shift_ms: float = pydantic.Field(default=10.0, ge=1, le=1000)
    mel_bins: int = pydantic.Field(default=23, ge=3, le=1024)
    low_frequency: float = pydantic.Field(default=20.0, ge=0)
    high_frequency: float = 0.0
    cepstra: int = pydantic.Field(default=13, ge=1)
    use_energy: bool | None = None
    snip_edges: bool = True
    channel: int | None = pydantic.Field(default=None, ge=0)
    resample: bool = False
    table_dimension: int | None = pydantic.Field(default=None, ge=1, alias="dimension")
    cmvn: CmvnConfig = CmvnConfig()

    @property
    def has_energy(self) -> bool:
        """Whether the first column is the log energy."""
        return self.kind == "mfcc" if self.use_energy is None else self.use_energy

    @property
    def dimension(self) -> int:
        """The number of features in a frame."""
        if self.table_dimension is not None:
            return self.table_dimension
        return self.cepstra if self.kind == "mfcc" else self.mel_bins + self.has_energy

    def offset_for_gain(self, decibels: float) -> Float[np.ndarray, " features"]:
        """Works out what a change of volume adds to every frame of features.

        Args:
            decibels: How much louder the audio is made; negative for quieter.

        Returns:
            A float32 vector with an entry for each feature.
        """
        offset = np.full(self.dimension, decibels * np.log(10) / 10, np.float32)
        if self.kind == "mfcc":
            offset[0] *= 1 if self.has_energy else np.sqrt(self.mel_bins)
            offset[1:] = 0
        return offset

    def _applies(self, setting: str) -> bool:
        return setting == "kind" or (setting in _TABLE_SETTINGS) == (self.kind == "table")

    @pydantic.model_serializer(mode="wrap")
    def _dump_what_applies(self, dump: pydantic.SerializerFunctionWrapHandler) -> dict[str, Any]:
        # Unused conversions are left out, so that releases without them can open the file.
        return {
            _key(name): value
            for name, value in dump(self).items()
            if self._applies(name) and (name, value) not in _CONVERSIONS.items()
        }

    @pydantic.model_validator(mode="after")
    def _check_kind(self) -> Self:
        given = (each for each in self.model_fields_set if getattr(self, each) not in _NOTHING)
        if unused := sorted(_key(name) for name in given if not self._applies(name)):
            raise ValueError(f"{', '.join(unused)} cannot be set when kind is {self.kind}.")
        if self.kind == "table" and self.table_dimension is None:
            raise ValueError("dimension is missing; give the number of columns in feats.scp.")
        return self

    @pydantic.model_validator(mode="after")
    def _check_filters(self) -> Self:
        # The feature library ends the whole process on these, so they are caught first.
        nyquist = self.sample_rate / 2
        high = self.high_frequency + (nyquist if self.high_frequency <= 0 else 0)
        if not self.low_frequency < high <= nyquist:
            raise ValueError(
                f"low_frequency and high_frequency span {self.low_frequency:g} to {high:g} Hz, "
                f"expected a range within 0 to {nyquist:g} Hz."
            )
        if self.kind == "mfcc" and self.cepstra > self.mel_bins:
            raise ValueError(f"cepstra is {self.cepstra}, more than the {self.mel_bins} mel_bins.")
        window = int(self.sample_rate * self.frame_length_ms / 1000)
        spectrum = _mel(np.fft.rfftfreq(1 << (window - 1).bit_length(), 1 / self.sample_rate)[:-1])
        edges = np.linspace(_mel(self.low_frequency), _mel(high), self.mel_bins + 2)
        if (
            np.searchsorted(spectrum, edges[2:]) <= np.searchsorted(spectrum, edges[:-2], "right")
        ).any():
            raise ValueError(
                f"mel_bins is {self.mel_bins}, which leaves some filters empty; "
                "use fewer, or a longer frame_length_ms."
            )
        return self


def compute_features(samples: Samples, config: FeatureConfig) -> Features:
    """Computes Kaldi's log-mel filterbanks or MFCCs of one recording.

    Args:
        samples: One channel at `config.sample_rate`, in the range of int16 and not of -1 to 1, as
            `read_audio` returns it.
        config: Which features to compute.

    Returns:
        A float32 `[frames, config.dimension]` matrix, with no rows if the audio is too short.

    Raises:
        ValueError: `samples` has not one axis, or the config's kind is "table".

    Example:
        >>> import numpy as np
        >>> from nnkit import data
        >>> one_second = 10_000 * np.sin(2 * np.pi * 440 * np.arange(16_000) / 16_000)
        >>> data.compute_features(one_second, data.FeatureConfig(mel_bins=40)).shape
        (98, 40)
    """
    if np.ndim(samples) != 1:
        raise ValueError(
            f"samples has shape {np.shape(samples)}, expected one channel: (samples,)."
        )
    starts = range(0, len(samples), SAMPLES_PER_BLOCK)
    blocks = (samples[start : start + SAMPLES_PER_BLOCK] for start in starts)
    return np.concatenate(list(feature_blocks(blocks, config)))


def feature_blocks(blocks: Iterable[Samples], config: FeatureConfig) -> Iterator[Features]:
    """Yields the frames that each block of samples completes, and then the last ones."""
    extractor, taken = _extractor(config), 0

    def take() -> Features:
        nonlocal taken
        frames = [extractor.get_frame(index) for index in range(taken, extractor.num_frames_ready)]
        # The frames are views of the extractor's memory, so they are copied before it drops them.
        block = np.array(frames, np.float32).reshape(len(frames), config.dimension)
        extractor.pop(len(frames))
        taken += len(frames)
        return block

    for samples in blocks:
        extractor.accept_waveform(config.sample_rate, samples.tolist())
        yield take()
    extractor.input_finished()
    yield take()


def _extractor(config: FeatureConfig) -> Any:
    import kaldi_native_fbank as knf

    if config.kind == "table":
        raise ValueError("The features are of kind table, so they cannot be computed from audio.")
    options = knf.MfccOptions() if config.kind == "mfcc" else knf.FbankOptions()
    options.use_energy = config.has_energy
    options.frame_opts.samp_freq = config.sample_rate
    options.frame_opts.frame_length_ms = config.frame_length_ms
    options.frame_opts.frame_shift_ms = config.frame_shift_ms
    options.frame_opts.snip_edges = config.snip_edges
    options.frame_opts.dither = 0
    options.mel_opts.num_bins = config.mel_bins
    options.mel_opts.low_freq = config.low_frequency
    options.mel_opts.high_freq = config.high_frequency
    if isinstance(options, knf.FbankOptions):
        return knf.OnlineFbank(options)
    options.num_ceps = config.cepstra
    return knf.OnlineMfcc(options)


def _key(setting: str) -> str:
    return FeatureConfig.model_fields[setting].alias or setting


def _mel(frequency: np.ndarray | float) -> np.ndarray:
    return 1127 * np.log1p(np.asarray(frequency) / 700)
