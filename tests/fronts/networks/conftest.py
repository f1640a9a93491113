import sys
from pathlib import Path

import pytest

sys.path += [str(Path(__file__).parents[1] / folder) for folder in ("plugin", "api", "soak", "peers")]
pytest.register_assert_rewrite("cluster")


@pytest.fixture(autouse=True)
def namespaces():
    from island import obstacle

    if obstacle():
        pytest.skip(obstacle())
