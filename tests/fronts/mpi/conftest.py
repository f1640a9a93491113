import itertools
import shutil

import pytest

pytest.register_assert_rewrite("launching")

from launching import MPIRUN, run_job  # noqa: E402

from harness.namespaces import require_namespaces  # noqa: E402


@pytest.fixture
def job(tmp_path, key):
    """Runs a command as four ranks, with the keywords as variables. The job's folder is then its `folder`."""
    require_namespaces()
    if not shutil.which(MPIRUN):
        pytest.skip(f"{MPIRUN} is not installed")
    numbers = itertools.count()

    def call(*command, options=(), **variables):
        call.folder = tmp_path / f"job{next(numbers)}"
        return run_job(call.folder, key, command, options, **variables)

    return call
