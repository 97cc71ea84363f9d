"""From records to a network.

A node is named for its type and its place in the file, such as `affine3` or `parallel1.2.tanh2`.
"""

import re

from flax import nnx

from nnkit._core.host import zero_key
from nnkit.formats.nnet1.editing import BIASES_ALONE, make_output
from nnkit.formats.nnet1.fields import Record
from nnkit.formats.nnet1.to_layers import METADATA_SETTINGS, layer_of, recurrent_tanh
from nnkit.graph import Builder, KaldiMetadata, Network, Ref


def build_network(records: list[Record]) -> Network:
    """In inference mode. The records must have been checked."""
    wiring = _Wiring()
    builder = wiring.builder
    last = wiring.chain(records, builder.input("input", records[0].in_features), "")
    make_output(builder.draft, last.name, "output")
    metadata = KaldiMetadata("nnet1", wiring.metadata).into({})
    stream = nnx.RngStream(zero_key(), tag="dropout")
    network = Network(*builder.draft.finish(), metadata=metadata, rngs=stream)
    network.eval()
    return network


class _Wiring:
    def __init__(self) -> None:
        self.builder = Builder()
        self.metadata: dict[str, dict[str, float]] = {}

    def chain(self, records: list[Record], x: Ref, prefix: str) -> Ref:
        for number, record in enumerate(records, start=1):
            stem = re.sub("(Transform|Component|Projected)$", "", record.kind).lower()
            name = f"{prefix}{stem}{number}"
            if record.branches:
                x = self.parallel(record, x, name)
            elif record.kind == "RecurrentComponent":
                x = self.recurrent(record, x, name)
            else:
                x = self.layer(record, x, name)
        return x

    def layer(self, record: Record, x: Ref, name: str) -> Ref:
        settings = record.settings
        if metadata := {key: settings[key] for key in settings if key in METADATA_SETTINGS}:
            if metadata.get("BiasLearnRateCoef") and not settings["LearnRateCoef"]:
                metadata[BIASES_ALONE] = True
            self.metadata[name] = metadata
        return self.builder.layer(layer_of(record), x, name=name)

    def parallel(self, record: Record, x: Ref, name: str) -> Ref:
        start, results = 0, []
        for number, branch in enumerate(record.branches, start=1):
            stop = start + branch[0].in_features
            part = self.builder.slice(x, start, stop, name=f"{name}.{number}.input")
            results.append(self.chain(branch, part, f"{name}.{number}."))
            start = stop
        return self.builder.append(*results, name=name)

    def recurrent(self, record: Record, x: Ref, name: str) -> Ref:
        previous = self.builder.past(name, name=f"{name}.previous")
        operand = self.builder.append(x, previous, name=f"{name}.operand")
        total = self.layer(record, operand, f"{name}.affine")
        tanh = recurrent_tanh(record.out_features, record.settings)
        return self.builder.layer(tanh, total, name=name)
