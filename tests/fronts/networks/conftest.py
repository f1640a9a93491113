import sys
from pathlib import Path

import pytest

pytest.register_assert_rewrite("cluster")


@pytest.fixture(autouse=True)
def namespaces():
    from island import obstacle

    if obstacle():
        pytest.skip(obstacle())
