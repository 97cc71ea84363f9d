import pytest

from tests.training.helpers import SOFTMAX, write_data


@pytest.fixture
def folder(tmp_path):
    write_data(tmp_path)
    (tmp_path / "net.proto").write_text(SOFTMAX)
    return tmp_path
