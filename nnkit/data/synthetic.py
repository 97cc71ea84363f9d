"""A small synthetic corpus, so that nnkit can be tried with no download. It is not real speech.

A word is a glide through a few vowel-like sounds: harmonics of a pitch, shaped by two formants.
"""

import tempfile
from pathlib import Path

import numpy as np
from jaxtyping import Float

from nnkit._core.errors import InputError

SAMPLE_RATE = 8000
SPLITS = {"train": 600, "dev": 60, "test": 100}
SPEAKERS = 8
_FORMANTS = {"a": (730, 1090), "e": (530, 1840), "i": (270, 2290), "o": (570, 840), "u": (300, 870)}
# Mirrored pairs have the same sounds, so a model has to learn their order.
WORDS = ("ai", "ia", "eu", "ue", "oi", "io", "aua", "eoe")


def synthesise_corpus(directory: str | Path, seed: int = 0) -> None:
    """Writes the data directories `train`, `dev` and `test`, with their audio, to a new folder.

    They have 600, 60 and 100 short utterances of made-up words, at 8 kHz.

    Args:
        directory: The folder to make. If it exists, it must be empty.
        seed: Decides the voices, the words and the noise.

    Raises:
        InputError: The folder exists, and is not empty.
    """
    import soundfile

    directory = Path(directory).resolve()
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise InputError(f"{directory}: already exists; name a new or empty directory.")
    directory.parent.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(seed)
    voices = rng.uniform((90, 0.92), (220, 1.08), (SPEAKERS, 2))
    with tempfile.TemporaryDirectory(dir=directory.parent) as scratch:
        draft = Path(scratch) / "corpus"
        (draft / "wav").mkdir(parents=True)
        for split, count in SPLITS.items():
            tables = {"wav.scp": "", "text": "", "utt2spk": ""}
            for index in range(count):
                speaker = index * SPEAKERS // count
                key = f"synthetic{speaker}_{split}_{index:03}"
                words = list(rng.choice(WORDS, rng.integers(1, 5)))
                pitch, formant_scale = voices[speaker]
                samples = _speak(words, pitch, formant_scale, rng)
                soundfile.write(draft / "wav" / f"{key}.wav", samples, SAMPLE_RATE, "PCM_16")
                tables["wav.scp"] += f"{key} {directory / 'wav' / key}.wav\n"
                tables["text"] += f"{key} {' '.join(words)}\n"
                tables["utt2spk"] += f"{key} synthetic{speaker}\n"
            (draft / split).mkdir()
            for name, content in tables.items():
                (draft / split / name).write_text(content, encoding="utf-8")
        draft.replace(directory)


def _speak(
    words: list[str], pitch: float, formant_scale: float, rng: np.random.Generator
) -> Float[np.ndarray, " samples"]:
    def pause() -> np.ndarray:
        return np.zeros(int(rng.uniform(0.02, 0.08) * SAMPLE_RATE))

    parts = [pause()]
    for word in words:
        parts += [_say_word(word, pitch * rng.uniform(0.9, 1.1), formant_scale, rng), pause()]
    samples = np.concatenate(parts)
    samples *= rng.uniform(0.1, 0.6) / np.abs(samples).max()
    return samples + rng.normal(0, rng.uniform(0.002, 0.02), len(samples))


def _say_word(
    word: str, pitch: float, formant_scale: float, rng: np.random.Generator
) -> Float[np.ndarray, " samples"]:
    progress = np.linspace(0, 1, int(len(word) * rng.uniform(0.08, 0.13) * SAMPLE_RATE))
    centres = (np.arange(len(word)) + 0.5) / len(word)
    targets = formant_scale * np.array([_FORMANTS[sound] for sound in word])
    pitches = pitch * (1.05 - 0.1 * progress)
    harmonics = np.arange(1, SAMPLE_RATE / 2 / pitches.max())[:, None]
    gains = sum(
        1 / (1 + ((harmonics * pitches - np.interp(progress, centres, formant)) / 90) ** 2)
        for formant in targets.T
    )
    phases = 2 * np.pi * harmonics * np.cumsum(pitches) / SAMPLE_RATE
    envelope = np.minimum(1, 12 * np.minimum(progress, 1 - progress))
    return envelope * (gains * np.sin(phases)).sum(axis=0)
