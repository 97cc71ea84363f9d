import numpy as np

from nnkit.tables import open_table, read_table

_rng = np.random.default_rng(0)
MATRICES = {
    "long": _rng.normal(3, 10, (40, 5)).astype(np.float32),
    "één": _rng.normal(size=(1, 3)).astype(np.float32),
    "constant": np.full((12, 2), -7, np.float32),
}
SAMPLES = {
    "matrix": MATRICES | {"empty": np.zeros((0, 0), np.float32)},
    "vector": {"empty": np.zeros(0, np.float32), "v": np.float32([1e-30, -1 / 3, 2e30])},
    "integers": {"empty": np.int32([]), "i": np.int32([0, 10, 32, -(2**31), 2**31 - 1])},
    "token": {"a": "ann", "b": "bo"},
}


def write(specifier, table, kind="matrix", **options):
    with open_table(specifier, kind, **options) as writer:
        for key, value in table.items():
            writer.write(key, value)


def assert_holds(specifier, expected, kind="matrix", rtol=0.0, atol=0.0, **options):
    found = dict(read_table(specifier, kind, **options))
    assert list(found) == list(expected)
    for key, value in expected.items():
        np.testing.assert_allclose(found[key], value, rtol, atol, strict=True, err_msg=key)
