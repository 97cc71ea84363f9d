"""The features and alignments that a Kaldi recipe has stored in a data directory."""

from pathlib import Path
from typing import Any

import numpy as np

from nnkit.data.cmvn import CmvnConfig, apply_cmvn
from nnkit.errors import InputError, raise_problems
from nnkit.tables import Kind, read_table

_NO_CMVN = CmvnConfig()


def read_feature_table(
    directory: str | Path, cmvn: CmvnConfig = _NO_CMVN, *, allow_commands: bool = False
) -> dict[str, np.ndarray]:
    """Each utterance's float32 frames, in the order of the directory's feats.scp.

    Raises:
        InputError: Names the utterances that cannot be read, differ in dimension or are not finite.
    """
    path = Path(directory) / "feats.scp"
    features = _read_whole(path, "matrix", allow_commands)
    first = next((key for key, frames in features.items() if frames.size), None)
    if first is None:
        raise InputError(f"{path}: has no frames.")
    dimension, problems = features[first].shape[1], []
    for key, frames in features.items():
        if frames.size and frames.shape[1] != dimension:
            problems.append(
                f"{path}: {key} has dimension {frames.shape[1]}, but {first} has {dimension}."
            )
            continue
        with np.errstate(over="ignore"):
            features[key] = frames.astype(np.float32, copy=False).reshape(len(frames), dimension)
        if not np.isfinite(features[key]).all():
            problems.append(f"{path}: {key} has values that are NaN or infinite.")
    raise_problems(problems)
    if cmvn.means:
        _normalise(features, Path(directory), cmvn, allow_commands)
    return features


def read_alignments(
    directory: str | Path, *, allow_commands: bool = False
) -> dict[str, np.ndarray]:
    """Each utterance's pdf ids, one a frame, from ali.scp, ali.ark or ali.ark.gz."""
    path = _find_table(Path(directory), "ali", "ali-to-pdf")
    alignments = _read_whole(path, "integers", allow_commands)
    raise_problems(
        [f"{path}: {key} has a negative id." for key, ids in alignments.items() if (ids < 0).any()]
    )
    return alignments


def _normalise(
    features: dict[str, np.ndarray], directory: Path, cmvn: CmvnConfig, allow_commands: bool
) -> None:
    path, utt2spk = _find_table(directory, "cmvn", "compute-cmvn-stats"), directory / "utt2spk"
    statistics = _read_whole(path, "matrix", allow_commands)
    owners = {key: key for key in features}
    if cmvn.per_speaker and utt2spk.exists():
        owners = _read_whole(utt2spk, "token", allow_commands)
    problems = []
    for key, frames in features.items():
        if (owner := owners.get(key)) is None:
            problems.append(f"{utt2spk}: {key} has no speaker.")
        elif owner not in statistics:
            whose = key if owner == key else f"{owner}, the speaker of {key}"
            problems.append(f"{path}: has no statistics for {whose}.")
        else:
            try:
                features[key] = apply_cmvn(frames, statistics[owner], cmvn.variances)
            except ValueError as error:
                problems.append(f"{path}: the statistics for {key} {error}")
    raise_problems(problems)


def _find_table(directory: Path, stem: str, maker: str) -> Path:
    names = [f"{stem}.scp", f"{stem}.ark", f"{stem}.ark.gz"]
    for name in names:
        # A broken link is a table that is meant to be there.
        if (directory / name).exists() or (directory / name).is_symlink():
            return directory / name
    raise InputError(f"{directory}: has none of {', '.join(names)}; Kaldi's {maker} makes one.")


def _read_whole(path: Path, kind: Kind, allow_commands: bool) -> dict[str, Any]:
    specifier = f"{'scp' if path.suffix == '.scp' else 'ark'}:{path}"
    # A recipe's paths are relative to its own folder, which is somewhere above the data.
    search = [*path.absolute().parents, *path.resolve().parents]
    table = {}
    for key, value in read_table(specifier, kind, allow_commands=allow_commands, search=search):
        if key in table:
            raise InputError(f"{path}: {key} is repeated.")
        table[key] = value
    return table
