"""The repository is read while other uploads and deletes move its folders."""

import os
import shutil
from pathlib import Path

import pytest

from app.errors import Conflict
from app.repository.layout import version_numbers
from app.repository.store import Store
from app.settings import Settings
from tests.support.serving import lay_out


@pytest.fixture
def vanishing(tmp_path, monkeypatch):
    """A folder that goes between being seen and being listed."""
    folder, scandir = tmp_path / "going", os.scandir
    lay_out(folder, {"1/model.onnx": bytes(50)})

    def late(path):
        if not isinstance(path, int) and Path(path) == folder:
            shutil.rmtree(folder)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", late)
    return folder


def test_the_size_counts_what_is_still_there(tmp_path, vanishing):
    lay_out(tmp_path, {"staying/1/model.onnx": bytes(20)})
    store = Store(Settings(repository=tmp_path, max_repository_bytes=10))
    with pytest.raises(Conflict, match="at 20 bytes"):
        store.check_room("staying")


def test_a_model_that_has_just_gone_has_no_versions(vanishing):
    assert version_numbers(vanishing) == []
