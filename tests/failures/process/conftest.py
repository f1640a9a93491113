from functools import partial
from pathlib import Path

import pytest

from harness.job import Job


@pytest.fixture
def new_job(tmp_path):
    """Makes jobs whose ranks can disturb their own process."""
    return partial(Job, tmp_path, driver=Path(__file__).with_name("process_driver.py"))
