"""The check of the order of src/'s folders, which `make lint` runs."""

import shutil
import subprocess
import sys

import pytest

from harness.paths import ROOT


@pytest.mark.parametrize(
    ("file", "include", "allowed"),
    [
        ("net/channel/a.cc", "net/transport/tcp/socket.h", True),
        ("net/transport/tcp/a.cc", "net/transport/stream.h", True),
        ("cli/a.cc", "tune/tune.h", True),
        ("base/a.h", "crypto/secret.h", False),
        ("net/transport/a.cc", "net/network.h", False),
        ("kernels/device/a.cuh", "kernels/mailbox.h", False),
        ("cli/a.cc", "plugin/net.h", False),
        ("base/a.cc", "base/../net/network.h", False),
        ("unlisted/a.cc", "base/text.h", False),
    ],
)
def test_an_include_may_only_point_to_an_earlier_folder(tmp_path, file, include, allowed):
    (tmp_path / "scripts").mkdir()
    script = shutil.copy(ROOT / "scripts/check_layers.py", tmp_path / "scripts")
    source = tmp_path / "src" / file
    source.parent.mkdir(parents=True)
    source.write_text(f'#include "{include}"\n')
    result = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert (result.returncode == 0, file in result.stderr) == (allowed, not allowed)
