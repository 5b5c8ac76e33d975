"""Which kernels a device has when a test does not say.

The tests of right answers ask for `each_kind_of_kernel`. `--kernels=jit` runs all the others with
the generated kernels too.
"""

from functools import partialmethod

import pytest

from simulator import Device
from tests.support import server

KINDS = ("numpy", "jit")


def pytest_addoption(parser):
    parser.addoption("--kernels", choices=KINDS, default="numpy")


def use_kernels(patch, kind):
    patch.setattr(Device, "__init__", partialmethod(Device.__init__, kernels=kind))
    patch.setitem(server.ENVIRONMENT, "IPUSERVE_KERNELS", kind)


@pytest.fixture(scope="session", autouse=True)
def chosen_kernels(pytestconfig):
    with pytest.MonkeyPatch.context() as patch:
        if (kind := pytestconfig.getoption("kernels")) != "numpy":
            use_kernels(patch, kind)
        yield


@pytest.fixture
def numpy_kernels(monkeypatch):
    use_kernels(monkeypatch, "numpy")


@pytest.fixture(params=KINDS)
def each_kind_of_kernel(request, monkeypatch):
    use_kernels(monkeypatch, request.param)
