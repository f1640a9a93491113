"""Job keys and party keys."""

import base64
import os
import random
import subprocess

from harness.paths import HUSHRING

KEY = random.Random("key").randbytes(32)
OTHER_KEY = random.Random("other key").randbytes(32)


def encoded(key):
    return base64.b64encode(key).decode()


def new_key():
    """A value for HUSHRING_KEY."""
    return encoded(os.urandom(32))


def keygen(path):
    """Makes a key file, and gives its path."""
    subprocess.run([HUSHRING, "keygen", path], check=True, capture_output=True)
    return path


def pubkey(path):
    """The public key of the party whose key file this is, as a party file lists it."""
    return subprocess.check_output([HUSHRING, "pubkey", path], text=True).strip()


def read_key(path):
    return base64.b64decode(path.read_text())
