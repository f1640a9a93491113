import sys
from pathlib import Path

import pytest

pytest.register_assert_rewrite("blows", "job")
