import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[1] / "plugin"))
pytest.register_assert_rewrite("blows", "job")
