import pytest

pytest.register_assert_rewrite("job")

from harness.keys import keygen


@pytest.fixture
def keyed(tmp_path):
    """A node's variables, with the job's key."""
    return {"HUSHRING_KEY_FILE": keygen(tmp_path / "job.key")}


@pytest.fixture
def host(keyed):
    return keyed | {"HUSHRING_ENGINE": "host"}


@pytest.fixture
def device(keyed):
    return keyed | {"HUSHRING_ENGINE": "device"}
