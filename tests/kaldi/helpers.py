import numpy as np
import pytest

from nnkit import inference, tables
from tests.helpers import assert_close, noise, run

QUICK_RECIPES = "fast_lstmp", "tdnn_stats_sad", "xvector"
_OTHERS = """
    blstmp cnn_tdnn_ocr cnn_tdnnf cnn_tdnnf_attention_specaug fast_lstm lstmp resnet_image
    rnnlm_fast_lstmp tdnn_attention tdnn_autoencoder tdnn_batchnorm_chain tdnn_fast_blstmp
    tdnn_fast_lstmp_dropout tdnn_fast_lstmp_xent tdnn_fast_norm_opgru tdnn_fast_pgru tdnn_gru
    tdnn_lstmb tdnn_norm_opgru tdnn_output_bottleneck tdnn_xent tdnnf tdnnf_no_ivector
"""
SLOW_RECIPES = _OTHERS.split()
every_recipe = pytest.mark.parametrize(
    "recipe",
    [
        *(pytest.param(name, marks=pytest.mark.optimised) for name in QUICK_RECIPES),
        *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW_RECIPES),
    ],
)


def archive(path, kind="matrix"):
    return dict(tables.read_table(f"ark:{path}", kind))


def write_archive(path, entries, kind="matrix"):
    with tables.open_table(f"ark:{path}", kind) as table:
        for key, values in entries.items():
            table.write(key, values)
    return f"ark:{path}"


def assert_tables_close(found, expected, kind="matrix", tolerance=1e-4):
    """The same keys in the same order, and each value within a share of the table's largest."""
    found, expected = archive(found, kind), archive(expected, kind)
    assert [(k, v.shape) for k, v in found.items()] == [(k, v.shape) for k, v in expected.items()]
    assert_close(*(np.concatenate(list(each.values())) for each in (found, expected)), tolerance)


def compute(*arguments):
    assert run("compute", *arguments) == 0


def chain(width, *components, ivector=0):
    """A config that runs `components` in turn. One may end in `<descriptor`; {} is the last."""
    lines, last = [f"input-node name=input dim={width}"], "input"
    if ivector:
        lines.append(f"input-node name=ivector dim={ivector}")
    for index, component in enumerate(components):
        settings, _, descriptor = component.partition(" <")
        kind, _, settings = settings.partition(" ")
        name, descriptor = f"c{index}", (descriptor or "{}").replace("{}", last)
        lines.append(f"component name={name} type={kind}Component {settings}")
        lines.append(f"component-node name={name} component={name} input={descriptor}")
        last = name
    return "\n".join([*lines, f"output-node name=output input={last}", ""])


def features(width, *lengths):
    return {f"utt{n}": noise(n, length, width) for n, length in enumerate(lengths)}


def assert_kaldi_agrees(kaldi, tmp_path, network, exported, data, *flags):
    """`network` in nnkit, beside the file `exported` in Kaldi, on whole utterances."""
    table = write_archive(tmp_path / "in", data)
    kaldi(
        "nnet3-compute",
        "--use-gpu=no",
        "--frames-per-chunk=600",
        *flags,
        exported,
        table,
        f"ark:{tmp_path}/kaldi",
    )
    write_archive(tmp_path / "ours", dict(inference.compute(network, data.items())))
    assert_tables_close(tmp_path / "ours", tmp_path / "kaldi")
