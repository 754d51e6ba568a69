import logging

import pytest


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def notes(caplog):
    """Gives the notes so far, as one text."""
    caplog.set_level(logging.INFO, logger="puffer_train")
    return lambda: caplog.text
