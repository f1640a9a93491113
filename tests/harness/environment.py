"""The variables that choose a suite's form, and those that a process under test is given."""

import os

from harness.keys import KEY, encoded
from harness.paths import BUILD, ENV_PLUGIN, PLUGIN, ROOT

SOAK = os.environ.get("SOAK") == "1"  # ctest -C soak
FULL = os.environ.get("FULL") == "1"  # ctest -C full

# Settings of the caller's shell or scheduler, which would change what the product does.
SETTINGS = ("NCCL_", "HUSHRING_", "GLOO_", "SLURM_", "OMPI_", "PMI_", "MASTER_", "RANK", "LOCAL_", "WORLD_SIZE")
# Many tests compare all that a program prints. Those on real NCCL and of whole jobs keep the summary.
LOOPBACK = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_CONF_FILE": os.devnull, "HUSHRING_SUMMARY": "off"}
# Real NCCL would otherwise open InfiniBand devices, and listen on a fixed port.
REAL_NCCL = {"NCCL_IB_DISABLE": "1", "NCCL_RAS_ENABLE": "0"}
# Lets a Python child import the harness, and caches its bytecode in the build folder, as pytest.cmake does.
PYTHON_CHILD = {
    "PYTHONPATH": f"{ROOT / 'tests'}:{ROOT / 'python'}",
    "PYTHONPYCACHEPREFIX": BUILD / "tests/pycache",
    "PYTHONDONTWRITEBYTECODE": None,
    "BUILD_DIR": BUILD,
}


def scrubbed(variables):
    """This process's variables without the SETTINGS, and with these added as strings. None unsets one."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(SETTINGS)}
    return {name: str(value) for name, value in (inherited | variables).items() if value is not None}


def environment(**variables):
    """The variables of a process that uses the host engine on loopback, with the key KEY."""
    defaults = {
        "NCCL_NET": "hushring",
        "NCCL_NET_PLUGIN": PLUGIN,
        "NCCL_ENV_PLUGIN": ENV_PLUGIN,
        "HUSHRING_KEY": encoded(KEY),
        "HUSHRING_ENGINE": "host",
        "HUSHRING_POOL_BYTES": "8M",
        "HUSHRING_SOCKETS": "1",
    }
    return scrubbed(PYTHON_CHILD | LOOPBACK | defaults | variables)
