import numpy as np

from nnkit import tables
from tests.helpers import assert_close
from tests.training.test_cli import run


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
