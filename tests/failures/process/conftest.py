import sys
from functools import partial
from pathlib import Path

import pytest

pytest.register_assert_rewrite("job")

from harness.job import Job


@pytest.fixture
def new_job(tmp_path):
    """Makes jobs whose ranks can do mischief to their own process."""
    return partial(Job, tmp_path, driver=Path(__file__).with_name("mischief.py"))
