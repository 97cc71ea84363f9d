import pytest

from nnkit.formats import save_recogniser
from tests.decoding import models


@pytest.fixture(scope="session")
def recognisers():
    return {kind: models.recogniser(kind) for kind in ("ctc", "transducer")}


@pytest.fixture(scope="session")
def model_files(recognisers, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for kind, recogniser in recognisers.items():
        save_recogniser(recogniser, folder / kind)
    return {kind: folder / kind for kind in recognisers}
