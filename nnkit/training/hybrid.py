"""Frame-level training on Kaldi's pdf alignments, for a model that Kaldi's decoder then uses."""

from nnkit.graph import Network
from nnkit.training import loop
from nnkit.training.devices import Team
from nnkit.training.monitor import Monitor
from nnkit.training.run import Run
from nnkit.training.tasks.hybrid.config import HybridConfig
from nnkit.training.tasks.hybrid.corpus import AlignedCorpus
from nnkit.training.tasks.hybrid.priors import write_counts
from nnkit.training.tasks.hybrid.start import prepare

__all__ = ["AlignedCorpus", "HybridConfig", "prepare", "train", "write_counts"]


def train(
    config: HybridConfig,
    network: Network,
    corpus: AlignedCorpus,
    valid: AlignedCorpus | None = None,
    monitor: Monitor | None = None,
    *,
    run: Run | None = None,
    team: Team | None = None,
) -> Network:
    """Calls `nnkit.training.train`, with the arguments in the order that `prepare` returns them.

    Args:
        config: The run's settings.
        network: The network to start from. It is not changed.
        corpus: The training set.
        valid: The validation set, which is scored after each epoch, if there is one.
        monitor: Is told of each step and epoch.
        run: Where checkpoints, metrics and models go, and where training resumes from. By
            default nothing is written.
        team: The devices to train on; by default the run's, or else one.

    Returns:
        The trained network, in inference mode, with its priors.

    Raises:
        InputError: The settings do not suit the network or the run, or training diverged.
        Interrupted: A signal stopped a `run`, after a checkpoint.
    """
    return loop.train(config, corpus, valid, monitor, network, run=run, team=team)
