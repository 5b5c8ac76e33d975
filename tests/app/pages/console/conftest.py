import pytest

from tests.support.console import MIXES_ROWS
from tests.support.pages import two_layers
from tests.support.server import Server


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    """A test that changes a model uploads its own."""
    repository = tmp_path_factory.mktemp("models")
    (repository / "broken/1").mkdir(parents=True)
    (repository / "broken/1/model.onnx").write_text("<b>no model</b>")
    with Server(repository) as server:
        server.put("mlp", two_layers())
        server.put("mixes", MIXES_ROWS)
        yield server
