"""The examples that users copy must run, and do what their text says."""

import json
import re

import numpy as np

from nnkit.formats import read_network_config
from tests.conftest import ROOT
from tests.helpers import assert_close


def run_examples(page):
    names = {}
    for block in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL):
        exec(block, names)
    return names


def test_the_readme():
    names = run_examples("README.md")
    assert names["y"].shape == (3, 100, 320)
    assert not names["y"][2, 35:].any()


def test_the_lstm_page():
    names = run_examples("docs/lstm.md")
    assert_close(names["weights"], names["copy"].weights, 0)
    assert names["vector"].size == names["blstm"].parameter_count


def test_the_components_page():
    losses = run_examples("docs/components.md")["losses"]
    assert losses[-1] < losses[0] / 5


def test_the_network_page(tmp_path):
    names = run_examples("docs/network.md")
    whole = names["net"](names["batch"]["input"]).outputs["output"]
    first, last = (names[each].outputs["output"] for each in ("first", "last"))
    assert_close(np.concatenate([first[:, :19], last[:, :31]], axis=1), whole)
    assert_close(names["packed"].outputs["output"][0, :50], whole[0])
    config = re.search(
        r"```yaml\n(.*?)```", (ROOT / "docs/network.md").read_text("utf-8"), re.DOTALL
    )
    (tmp_path / "net.yaml").write_text(config[1])
    assert_close(
        read_network_config(tmp_path / "net.yaml")(names["batch"]).outputs["output"], whole
    )


def test_the_editing_page():
    names = run_examples("docs/network-editing.md")
    assert (names["adapted"].width("output"), len(names["gates"])) == (30, 3)
    assert names["report"].saved == 256 * 104 - 16 * (256 + 104)
    assert names["check"]


def test_the_notebook():
    names = {}
    for cell in json.loads((ROOT / "notebooks/lstm.ipynb").read_text("utf-8"))["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), names)
    assert names["loss"] < 0.02
    continued, reset = np.abs(names["second"] - names["whole"][:, 6:]).max(axis=(1, 2))
    assert continued < 1e-5 < 0.1 < reset


def test_the_transducer_page():
    names = run_examples("docs/transducer.md")
    assert names["best"].tokens == names["partial"].lists()[0][0].tokens == (1, 3, 2)
    assert (names["frames"] >= 0).tolist() == [[True] * 3, [True, True, False]]
    assert names["errors"] == (0, 0, 0, 2)
    assert names["candidates"].risks[:, 0].tolist() == [0, 0]
