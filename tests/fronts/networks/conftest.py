import pytest

from harness.namespaces import require_namespaces


@pytest.fixture(autouse=True)
def namespaces():
    require_namespaces()
