"""Kaldi data directories: wav.scp or feats.scp, and optionally text, utt2spk and segments."""

import logging
import math
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from nnkit._core.errors import InputError, raise_problems
from nnkit.data.audio_files import locate_audio
from nnkit.data.stored import folders_above
from nnkit.data.text_tables import Entry, read_text_table
from nnkit.data.tokens import composed

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Utterance:
    """An entry of a data directory: where an utterance's audio is, and what was said in it.

    It holds no audio or features. `nnkit.inference.Utterance` is another thing: features in memory,
    ready for a network.

    Attributes:
        key: The utterance's name.
        path: The audio file, or `archive:offset`. For a command or stored features, it is the table
            that lists them.
        start: Where it starts in the recording, in seconds.
        end: Where it ends, in seconds; `None` for the end of the recording.
        words: The transcript, in Unicode's composed form; `None` if the directory has none.
        speaker: As utt2spk has it; `None` if that does not say.
        command: What writes the audio, as wav.scp has it, with the final `|`.
        channel: The segment's own, counted from 0, which overrides the config's.
    """

    key: str
    path: Path
    start: float = 0.0
    end: float | None = None
    words: tuple[str, ...] | None = None
    speaker: str | None = None
    command: str | None = None
    channel: int | None = None


def read_data_directory(
    directory: str | Path,
    *,
    transcribed: bool = False,
    stored_features: bool = False,
    allow_commands: bool = False,
) -> list[Utterance]:
    """Lists a directory's utterances in the order of `segments`, or else of `wav.scp`.

    A relative path in `wav.scp` is tried in the working directory, as in Kaldi, then in `directory`
    and each folder above it.

    Args:
        directory: Holds the tables.
        transcribed: Require a transcript, which may be empty, for every utterance, and an utterance
            for every transcript.
        stored_features: List the utterances of `feats.scp` instead.
        allow_commands: Accept entries that are commands. None is run here.

    Returns:
        The utterances. No recording has been opened.

    Raises:
        InputError: Names each line or key that is malformed, repeated or unmatched.
    """
    directory = Path(directory)
    script = directory / ("feats.scp" if stored_features else "wav.scp")
    if not directory.is_dir():
        raise InputError(f"{directory}: not a directory; expected one that holds {script.name}.")
    if not script.exists() and (directory / "feats.scp").exists():
        raise InputError(
            f"{directory}: has feats.scp but no wav.scp; stored features need a config or model "
            "whose features.kind is table."
        )
    problems: list[str] = []
    recordings = read_text_table(script, problems)
    texts = _read_optional(directory / "text", problems, required=transcribed)
    speakers = _read_optional(directory / "utt2spk", problems)
    segments = None if stored_features else _read_optional(directory / "segments", problems)
    index = script if segments is None else directory / "segments"
    entries = recordings if segments is None else segments

    for key, (place, value) in recordings.items():
        if not value:
            problems.append(f"{place}: {key} has no path; expected 'key path'.")
        elif value.endswith("|") and not allow_commands:
            problems.append(f"{place}: {key} is a command, which runs only with --allow-commands.")
    for key, (place, value) in (speakers or {}).items():
        if len(value.split()) != 1:
            problems.append(f"{place}: expected 'key speaker', with one speaker for {key}.")
    if not entries:
        problems.append(f"{index}: lists no utterances.")
    if transcribed and texts is not None:
        problems += _transcript_problems(directory / "text", texts, index, entries)
    elif unmatched := [key for key in texts or () if key not in entries]:
        logger.warning(
            f"{directory / 'text'}: {len(unmatched)} keys, such as {unmatched[0]}, have no "
            f"recording in {index}, and are left out."
        )

    utterances, search = [], folders_above(script)
    located = cache(lambda source: locate_audio(Path(source), search))
    for key, (place, value) in entries.items():
        try:
            segment = (key, 0.0, None, None) if segments is None else _parse_segment(value)
        except ValueError as error:
            problems.append(f"{place}: {key}: {error}")
            continue
        recording, start, end, channel = segment
        if recording not in recordings:
            problems.append(f"{place}: {key} is part of {recording}, which is not in wav.scp.")
            continue
        words = tuple(composed(texts[key].value).split()) if texts and key in texts else None
        speaker = speakers[key].value if speakers and key in speakers else None
        source = recordings[recording].file_name
        command = source if source.endswith("|") and not stored_features else None
        path = script if command or stored_features else located(source)
        utterances.append(Utterance(key, path, start, end, words, speaker, command, channel))
    raise_problems(problems)
    return utterances


def _read_optional(
    path: Path, problems: list[str], required: bool = False
) -> dict[str, Entry] | None:
    # A broken link is a table that is meant to be there.
    return (
        read_text_table(path, problems) if required or path.exists() or path.is_symlink() else None
    )


def _transcript_problems(
    path: Path, texts: dict[str, Entry], index: Path, entries: dict[str, Entry]
) -> list[str]:
    lacking = {composed(key): key for key in entries if key not in texts}
    problems = []
    for key, (place, _) in texts.items():
        if key not in entries and (twin := lacking.pop(composed(key), None)):
            problems.append(
                f"{place}: the key is {key!a}, and in {index} it is {twin!a}; they look alike, "
                "but their accents are encoded differently."
            )
        elif key not in entries:
            problems.append(f"{place}: {key} has no recording in {index}.")
    return [f"{path}: {key} has no transcript." for key in lacking.values()] + problems


def _parse_segment(value: str) -> tuple[str, float, float | None, int | None]:
    try:
        recording, start, end, *rest = value.split()
        [channel] = [int(each) for each in rest] or [None]
        start, end = float(start), float(end)
    except ValueError:
        raise ValueError(
            f"found {value!r}, expected 'recording start end' in seconds, as in 'r 0.5 1.25', "
            "and perhaps a channel's number."
        ) from None
    if not (0 <= start < math.inf and (end == -1 or start < end < math.inf)):
        raise ValueError(f"runs from {start} to {end}, expected 0 <= start < end, or an end of -1.")
    return recording, start, None if end == -1 else end, None if channel == -1 else channel
