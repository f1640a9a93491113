import pytest

pytest.register_assert_rewrite("job")

from job import keygen  # noqa: E402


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
