import pytest

from tests.checkpoints.foreign import save_peer, small_peer


@pytest.fixture(scope="session")
def peer(vocabulary):
    return small_peer(vocabulary)


@pytest.fixture(scope="session")
def saved(peer, vocabulary, tmp_path_factory):
    """The peer's folder, as Transformers writes it. Tests change only copies."""
    return save_peer(peer, vocabulary, tmp_path_factory.mktemp("transformers"))
