from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from nnkit import layers as L
from tests.graph.examples import BATCH, LENGTHS, X, builder, elman, out
from tests.helpers import assert_close

AWKWARD = '<b>"a" & \\N {x}</b>'


def test_the_summary_and_dumps():
    net = elman().rename("a", AWKWARD)
    table = net.summary()
    assert table.caption == "9 nodes, 1 loops, 69 parameters"
    assert table.rows[3] == (AWKWARD, "Affine", "joined", 5, 45, "1: forward", "")
    assert AWKWARD in ElementTree.fromstring(net._repr_html_()).itertext()
    assert f"max {net.layer('y').kernel[...].max():.6g}" in net.dump("y")
    assert net.dump("o*") == "old = Past(1) <- h: width 5"


def test_the_drawing():
    svg = ElementTree.fromstring(elman().rename("a", AWKWARD).draw().render())

    def texts(kind):
        groups = (each for each in svg.iterfind(".//{*}g") if each.get("class") == kind)
        return [text.text.strip() for group in groups for text in group.iterfind("{*}text")]

    assert (texts("cluster"), texts("edge")) == (["loop 1: forward"], ["t-1"])
    assert AWKWARD in texts("node")


def test_tracing_shows_what_the_output_saw():
    g, x = builder()
    g["h"] = g.offset(x, 1) + g.if_defined(g.offset("h", -1))
    g.offset("h", -2, name="y", tags="output")
    net = g.build()
    values, times, valid = net.trace("h", X, LENGTHS)["h"]
    assert times[1][valid[1]].tolist() == [-2, -1, 0, 1]
    assert_close(values, out(net))


def test_the_first_nan():
    g, x = builder()
    g["root"] = g.layer(jnp.sqrt, g.sum(x, g.past("y"), name="total"), out_features=3)
    g["y"] = 0 * g["root"]
    net, x = g.build(), np.abs(X)
    x[1, 5] = np.nan
    assert net.first_nan(x, LENGTHS) is None
    x[1, 2, 1] = -1
    assert net.first_nan(x, LENGTHS)[:3] == ("root", 1, 2)


def test_the_profile():
    table = elman().profile(BATCH, LENGTHS)
    by_node = {row[0]: dict(zip(table.columns, row, strict=True)) for row in table.rows}
    assert by_node["y"]["value bytes"] == 2 * 7 * 4 * 4
    assert by_node["a"]["parameter bytes"] == 45 * 4
    assert [name for name, row in by_node.items() if row["ms"] is None] == ["joined", "a", "h"]


@pytest.mark.parametrize("wrong", [False, True])
def test_the_gradient_check(wrong):
    net = elman().insert("a", "drop", L.InvertedDropout, rate=0.2)
    if wrong:
        net = net.insert("a", "bad", lambda x: x + jax.lax.stop_gradient(x) / 100)
    check = net.check_gradients(BATCH, LENGTHS)
    assert sorted(check.failed) == ["a.bias", "a.kernel", "input x"] * wrong
    assert (bool(check), len(check.errors)) == (not wrong, 5)
