import sys
from functools import partial
from pathlib import Path

import pytest

sys.path += [str(Path(__file__).parents[1] / folder) for folder in ("peers", "plugin")]
pytest.register_assert_rewrite("job")

from job import Job  # noqa: E402


@pytest.fixture
def new_job(tmp_path):
    """Makes jobs whose ranks can do mischief to their own process."""
    return partial(Job, tmp_path, driver=Path(__file__).with_name("mischief.py"))
