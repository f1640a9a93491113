import itertools

import pytest

from harness.link import run_on_two_nodes
from harness.namespaces import require_namespaces


@pytest.fixture
def job(tmp_path, key):
    """Runs command(node) on both nodes, with the keywords as variables. The job's folder is then its `folder`."""
    require_namespaces()
    numbers = itertools.count()

    def call(command, swap=None, **variables):
        call.folder = tmp_path / f"job{next(numbers)}"
        ours = {"HUSHRING_KEY_FILE": key, "HUSHRING_ENGINE": "host", "HUSHRING_POOL_BYTES": "16M"}
        return run_on_two_nodes(call.folder, command, ours | variables, swap)

    return call
