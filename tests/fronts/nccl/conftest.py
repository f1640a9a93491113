import pytest


@pytest.fixture
def keyed(key):
    """A node's variables, with the job's key."""
    return {"HUSHRING_KEY_FILE": str(key)}


@pytest.fixture
def host(keyed):
    return keyed | {"HUSHRING_ENGINE": "host"}


@pytest.fixture
def device(keyed):
    return keyed | {"HUSHRING_ENGINE": "device"}
