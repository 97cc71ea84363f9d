"""Kaldi data directories, audio, features, tokens and batches. All of it runs on the host.

The audio libraries are imported by the functions that call them, so a program that reads only
stored features never loads them.
"""

from nnkit.data.audio import read_audio
from nnkit.data.batching import Batch, Batcher
from nnkit.data.cache import cache_feature_table, cache_features
from nnkit.data.cmvn import CmvnConfig
from nnkit.data.directory import Utterance, read_data_directory
from nnkit.data.features import FeatureConfig, compute_features
from nnkit.data.loading import load_features
from nnkit.data.store import FeatureStore
from nnkit.data.stored import read_alignments, read_feature_table
from nnkit.data.synthetic import synthesise_corpus
from nnkit.data.tokens import Vocabulary

__all__ = [
    "Batch",
    "Batcher",
    "CmvnConfig",
    "FeatureConfig",
    "FeatureStore",
    "Utterance",
    "Vocabulary",
    "cache_feature_table",
    "cache_features",
    "compute_features",
    "load_features",
    "read_alignments",
    "read_audio",
    "read_data_directory",
    "read_feature_table",
    "synthesise_corpus",
]
