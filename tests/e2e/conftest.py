import re

import pytest

from tests.support.server import Server
from tests.support.serving import ADD


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """Shared by every test that needs no flags of its own. It starts with `add`."""
    with Server(tmp_path_factory.mktemp("repository")) as server:
        server.put("add", ADD)
        yield server


@pytest.fixture
def name(request):
    """A model name that no other test uses."""
    return re.sub(r"\W", "-", request.node.name, flags=re.ASCII)[:120]
