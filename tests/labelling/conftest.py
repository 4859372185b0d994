import pytest
from support.labelling import ShiftedEngine, write_input_images


@pytest.fixture
def engine(monkeypatch):
    """The engine that `label` loads for every model."""
    engine = ShiftedEngine()
    monkeypatch.setattr("multibox.api.load.load_engine", lambda *_, **__: engine)
    monkeypatch.setattr("os.fsync", lambda _: None)
    return engine


@pytest.fixture
def inputs(tmp_path):
    return write_input_images(tmp_path / "inputs")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "drafts"
