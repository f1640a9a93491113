import resource
from pathlib import Path

import pytest

from harness.environment import SOAK
from harness.namespaces import OWN_NETWORK, in_own_network

resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)  # for the strangers
KERNELS = ["deferring", pytest.param("cookies", marks=in_own_network)]


# SYN cookies are the harder case for a listener, so the quick form takes only that one where it can.
@pytest.fixture(params=KERNELS[1:] if OWN_NETWORK and not SOAK else KERNELS)
def kernel(request):
    """Linux keeps a silent socket from a listener for a while, but not once a flood has made it use SYN cookies."""
    if request.param == "deferring":
        yield request.param
        return
    setting = Path("/proc/sys/net/ipv4/tcp_syncookies")  # of this test's namespace
    before = setting.read_text()
    setting.write_text("2")
    yield request.param
    setting.write_text(before)
