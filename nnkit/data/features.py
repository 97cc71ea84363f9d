"""Kaldi's log-mel filterbanks and MFCCs."""

from collections.abc import Iterable
from typing import Literal, Self

import kaldi_native_fbank as knf
import numpy as np
import pydantic
from jaxtyping import Float

from nnkit.data.audio import read_audio
from nnkit.data.directory import Utterance
from nnkit.errors import InputError, raise_problems
from nnkit.settings import Settings

Features = Float[np.ndarray, "frames features"]
SAMPLES_PER_PIECE = 1 << 18


class FeatureConfig(Settings):
    """Kaldi's options, with its defaults. There is no dither, so features are repeatable.

    Attributes:
        high_frequency: In Hz; zero or less counts down from the Nyquist frequency.
        cepstra: How many coefficients an MFCC keeps.
        use_energy: Put log energy in an MFCC's first column, or before a filterbank's. By default
            MFCCs do and filterbanks do not.
    """

    kind: Literal["fbank", "mfcc"] = "fbank"
    sample_rate: int = pydantic.Field(default=16000, ge=1000, le=384000)
    frame_length_ms: float = pydantic.Field(default=25.0, ge=2, le=1000)
    frame_shift_ms: float = pydantic.Field(default=10.0, ge=1, le=1000)
    mel_bins: int = pydantic.Field(default=23, ge=3, le=1024)
    low_frequency: float = pydantic.Field(default=20.0, ge=0)
    high_frequency: float = 0.0
    cepstra: int = pydantic.Field(default=13, ge=1)
    use_energy: bool | None = None
    snip_edges: bool = True

    @property
    def has_energy(self) -> bool:
        return self.kind == "mfcc" if self.use_energy is None else self.use_energy

    @property
    def dimension(self) -> int:
        return self.cepstra if self.kind == "mfcc" else self.mel_bins + self.has_energy

    def offset_for_gain(self, decibels: float) -> Float[np.ndarray, " features"]:
        """What making the audio louder by `decibels` adds to every frame."""
        offset = np.full(self.dimension, decibels * np.log(10) / 10, np.float32)
        if self.kind == "mfcc":
            offset[0] *= 1 if self.has_energy else np.sqrt(self.mel_bins)
            offset[1:] = 0
        return offset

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


def compute_features(samples: Float[np.ndarray, " samples"], config: FeatureConfig) -> Features:
    """Computes the features of samples in the range of int16, as `read_audio` returns them."""
    if np.ndim(samples) != 1:
        raise ValueError(
            f"samples has shape {np.shape(samples)}, expected one channel: (samples,)."
        )
    if config.kind == "mfcc":
        options = knf.MfccOptions()
        options.num_ceps = config.cepstra
    else:
        options = knf.FbankOptions()
    options.use_energy = config.has_energy
    options.frame_opts.samp_freq = config.sample_rate
    options.frame_opts.frame_length_ms = config.frame_length_ms
    options.frame_opts.frame_shift_ms = config.frame_shift_ms
    options.frame_opts.snip_edges = config.snip_edges
    options.frame_opts.dither = 0
    options.mel_opts.num_bins = config.mel_bins
    options.mel_opts.low_freq = config.low_frequency
    options.mel_opts.high_freq = config.high_frequency
    is_mfcc = isinstance(options, knf.MfccOptions)
    extractor = knf.OnlineMfcc(options) if is_mfcc else knf.OnlineFbank(options)
    # A list of Python floats is ten times the size of its array, so it is made in pieces.
    for start in range(0, len(samples), SAMPLES_PER_PIECE):
        piece = samples[start : start + SAMPLES_PER_PIECE]
        extractor.accept_waveform(config.sample_rate, piece.tolist())
    extractor.input_finished()
    frames = [extractor.get_frame(index) for index in range(extractor.num_frames_ready)]
    return np.array(frames, np.float32).reshape(len(frames), config.dimension)


def load_features(utterances: Iterable[Utterance], config: FeatureConfig) -> list[Features]:
    """Reads each utterance and computes its features.

    Raises:
        InputError: Names the utterances whose audio cannot be used, once all have been tried.
    """
    features, problems = [], []
    for utterance in utterances:
        try:
            samples = read_audio(utterance.path, config.sample_rate, utterance.start, utterance.end)
        except InputError as error:
            problems.append(f"{utterance.key}: {error}")
            continue
        if not problems:
            features.append(compute_features(samples, config))
    raise_problems(problems)
    return features


def _mel(frequency: np.ndarray | float) -> np.ndarray:
    return 1127 * np.log1p(np.asarray(frequency) / 700)
