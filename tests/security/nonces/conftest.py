from pathlib import Path

import pytest

from harness.paths import TEST_LIB

pytest.register_assert_rewrite("journal")

from journal import Journal  # noqa: E402

# Each library with one size of AES, and with ChaCha20.
LIBRARIES = {"fastest": {}, "libgcrypt": {"RECORDER_WITHOUT_IPSEC_MB": 1, "HUSHRING_CIPHER": "aes256-gcm"}}
LIBRARIES |= {f"{name}-chacha": each | {"HUSHRING_CIPHER": "chacha20-poly1305"} for name, each in LIBRARIES.items()}


class Recording:
    """Starts nodes that all write to one journal."""

    REKEY_BYTES = 32 << 10

    def __init__(self, start, folder, variables):
        self.start, self.folder, self.path = start, folder, folder / "journal"
        self.variables = variables | {
            "LD_PRELOAD": TEST_LIB / "libnonce_recorder.so",
            "RECORDER_FILE": self.path,
            "ON_GPU": "softgpu",
            "HUSHRING_REKEY_BYTES": self.REKEY_BYTES,
        }

    def node(self, calls, **options):
        needs = {"collnet": {"NCCL_COLLNET_ENABLE": 1}, "api": {"comm_id": None}}.get(calls, {})
        driver = Path(__file__).with_name("recorded_driver.py")
        return self.start(driver=driver, CALLS=calls, **self.variables | needs | options)

    def journal(self):
        return Journal(self.path)


@pytest.fixture
def recording(start, tmp_path, request):
    return Recording(start, tmp_path, LIBRARIES[getattr(request, "param", "fastest")])
