"""`hushring keygen`, and the keys that `hushring run` takes and refuses."""

import base64
import hmac
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

from harness.paths import HUSHRING

GOOD = base64.b64encode(random.Random(1).randbytes(32))


def write_key(contents, mode=0o600):
    path = Path("written.key")
    path.write_bytes(contents)
    path.chmod(mode)
    return path


def assert_refused(result, cause):
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.startswith("hushring: error: ") and cause in result.stderr
    assert GOOD[:12].decode() not in result.stderr


def test_keygen_writes_a_private_file_and_names_its_fingerprint(hushring):
    result = hushring("keygen", "new.key", umask=0)
    line = Path("new.key").read_bytes()
    secret = base64.b64decode(line[:-1], validate=True)
    assert (result.returncode, result.stdout, len(secret), line[-1:]) == (0, "", 32, b"\n")
    assert Path("new.key").stat().st_mode & 0o777 == 0o600
    assert hmac.digest(secret, b"hushring fingerprint\1", "sha256")[:8].hex() in result.stderr


def test_keygen_prints_a_new_key_each_time(hushring):
    results = [hushring("keygen"), hushring("keygen"), hushring("keygen", "-")]
    assert all((r.returncode, r.stderr, len(base64.b64decode(r.stdout))) == (0, "", 32) for r in results)
    assert len({result.stdout for result in results}) == 3
    assert not os.listdir()


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o644, 0o666], ids=oct)
def test_keygen_makes_a_redirected_file_private(hushring, mode):
    with write_key(b"", mode).open("w") as output:
        result = hushring("keygen", stdout=output)
    status = Path("written.key").stat()
    assert (result.returncode, result.stderr, status.st_size, status.st_mode & 0o777) == (0, "", 45, 0o600)


def test_keygen_never_overwrites(hushring, key):
    before = key.read_bytes()
    assert_refused(hushring("keygen", key), "never overwritten")
    assert key.read_bytes() == before
    Path("link").symlink_to("target")
    assert_refused(hushring("keygen", "link"), "never overwritten")
    assert not Path("target").exists()


def test_keygen_reports_what_it_cannot_write(hushring):
    assert_refused(hushring("keygen", "absent/job.key"), "cannot create absent/job.key: No such file")
    with open("/dev/full", "w") as full:
        result = hushring("keygen", stdout=full)
    assert result.returncode == 1 and "No space left" in result.stderr


def test_keygen_does_not_print_the_key_when_a_script_passes_an_empty_name(hushring):
    result = hushring("keygen", "")
    assert (result.returncode, result.stdout) == (2, "")


RAW = base64.b64decode(GOOD)
IMPORTED = {
    "raw": (RAW, RAW),
    "raw, with what looks like spaces and a byte order mark": (ODD := b"\xff\xfe" + RAW[2:30] + b" \n", ODD),
    "hex": (RAW.hex().encode(), RAW),
    "capitals and CRLF": (RAW.hex().upper().encode() + b"\r\n", RAW),
    "hex in UTF-16": (f"{RAW.hex()}\r\n".encode("utf-16"), RAW),
    "base64": (GOOD + b"\n", RAW),
}


@pytest.mark.parametrize(("given", "secret"), IMPORTED.values(), ids=IMPORTED)
def test_keygen_takes_a_key_from_standard_input(hushring, given, secret):
    with write_key(given).open() as file:
        assert hushring("keygen", "--stdin", "new.key", stdin=file, umask=0).returncode == 0
    assert Path("new.key").read_bytes() == base64.b64encode(secret) + b"\n"
    assert Path("new.key").stat().st_mode & 0o777 == 0o600


NO_KEYS = {
    "nothing, as when the KMS failed": (b"", "has 0 characters"),
    "16 bytes in hex": (RAW[:16].hex().encode(), "has 32 characters of text"),
    "a password of 31 letters": (b"correct horse battery staple!!!\n", "has 31 characters of text"),
    "raw bytes and a line end": (RAW + b"\n", "has 33 bytes"),
    "not hex": (RAW.hex()[:-1].encode() + b"g", "not hex"),
    "zeros": (b"0" * 64, "all zeros"),
    "a page of text": (b"x" * 10_000, "characters of text"),
}


@pytest.mark.parametrize(("given", "cause"), NO_KEYS.values(), ids=NO_KEYS)
def test_keygen_refuses_other_input(hushring, given, cause):
    with write_key(given).open() as file:
        assert_refused(hushring("keygen", "--stdin", "new.key", stdin=file), cause)
    assert not Path("new.key").exists()


UNUSUAL = {
    "no line end": GOOD,
    "CRLF": GOOD + b"\r\n",
    "BOM": b"\xef\xbb\xbf" + GOOD + b"\r\n",
    "UTF-16": (GOOD.decode() + "\r\n").encode("utf-16"),
    "blank lines": b"\n\r\n  " + GOOD + b" \t\n\n",
}


@pytest.mark.parametrize("contents", UNUSUAL.values(), ids=UNUSUAL)
def test_unusual_key_files_give_the_same_key(hushring, contents):
    result = hushring("run", "--", "true", HUSHRING_KEY_FILE=write_key(contents))
    assert (result.returncode, result.stderr) == (0, "")
    with write_key(contents).open() as file:  # a key from a descriptor is handed on as it was understood
        result = hushring("run", "sh", "-c", 'cat "$HUSHRING_KEY_FILE"', HUSHRING_KEY_FILE="/dev/stdin", stdin=file)
    assert result.stdout == GOOD.decode() + "\n"


BAD = {
    "empty": (b"", "is empty"),
    "blank": (b"\xef\xbb\xbf \r\n\n", "is empty"),
    "cut short": (GOOD[:20], "is too short"),
    "16 bytes": (base64.b64encode(b"sixteen bytes...") + b"\n", "is too short"),
    "hexadecimal": (base64.b64decode(GOOD).hex().encode(), "is too long"),
    "not base64": (GOOD[:20] + b"!" + GOOD[21:], "character 21 is not base64"),
    "raw bytes": (bytes(range(128, 160)), "is malformed"),
    "trailing words": (GOOD + b" # job 7\n", "is malformed"),
    "two keys": (GOOD + b"\n" + GOOD + b"\n", "more than one line"),
    "zeros": (base64.b64encode(bytes(32)), "all zeros"),
    "huge": (GOOD * 10_000, "far too long"),
}


@pytest.mark.parametrize(("contents", "cause"), BAD.values(), ids=BAD)
def test_a_bad_key_file_stops_the_job_before_it_starts(hushring, contents, cause):
    result = hushring("run", "--", "echo", "started", HUSHRING_KEY_FILE=write_key(contents))
    assert_refused(result, cause)
    assert "written.key" in result.stderr


MISPLACED = {
    "none": ({}, "no key: set HUSHRING_KEY_FILE or HUSHRING_KEY"),
    "empty variables": ({"HUSHRING_KEY": "", "HUSHRING_KEY_FILE": " "}, "no key"),
    "absent file": ({"HUSHRING_KEY_FILE": "absent.key"}, "absent.key: No such file"),
    "folder": ({"HUSHRING_KEY_FILE": "."}, "Is a directory"),
    "endless file": ({"HUSHRING_KEY_FILE": "/dev/zero"}, "far too long"),
    "key for a path": ({"HUSHRING_KEY_FILE": GOOD.decode()}, "looks like a key"),
    "short variable": ({"HUSHRING_KEY": GOOD[:20].decode()}, "HUSHRING_KEY is too short"),
    "both": ({"HUSHRING_KEY": GOOD.decode(), "HUSHRING_KEY_FILE": "job.key"}, "both HUSHRING_KEY and"),
}


@pytest.mark.parametrize(("variables", "cause"), MISPLACED.values(), ids=MISPLACED)
def test_a_missing_or_misplaced_key_stops_the_job(hushring, variables, cause):
    assert_refused(hushring("run", "--", "echo", "started", **variables), cause)


def test_a_key_that_others_can_read_gets_a_warning(hushring):
    result = hushring("run", "--", "true", HUSHRING_KEY_FILE=write_key(GOOD, 0o644))
    assert result.returncode == 0 and "warning: other users can read" in result.stderr


@pytest.mark.parametrize("mode", [0o620, 0o602], ids=oct)
def test_a_key_that_others_can_write_is_refused(hushring, mode):
    assert_refused(hushring("run", "--", "echo", HUSHRING_KEY_FILE=write_key(GOOD, mode)), "other users can write")


@pytest.mark.parametrize("text", [f'"{GOOD.decode()}"', GOOD[:-1].decode(), GOOD[:25].decode()])
def test_a_key_in_the_wrong_place_is_not_repeated(hushring, key, text):
    names = ("HUSHRING_KEY_FILE", "HUSHRING_AGGREGATOR_KEY_FILE", "HUSHRING_CIPHER")
    calls = [(words, {name: text}) for name in names for words in (["run", "true"], ["env"], ["doctor"])]
    lines = (["pubkey", text], ["run", f"--key={text}", "true"], ["run", f"HUSHRING_KEY={text}", "true"], ["env", text])
    for words, variables in calls + [(words, {}) for words in lines]:
        here = {"HUSHRING_KEY_FILE": key, "NCCL_SOCKET_IFNAME": "lo", "HUSHRING_TRANSPORT": "tcp"}
        result = hushring(*words, **here | variables)
        said = result.stdout + result.stderr
        assert result.returncode != 0 and "looks like a key" in said and GOOD[4:16].decode() not in said, said


def test_a_relative_path_becomes_absolute_and_a_link_stays(job_environment, key):
    Path("link").symlink_to(key)
    variables, notes = job_environment(HUSHRING_KEY_FILE="link")
    assert (variables["HUSHRING_KEY_FILE"], notes) == (str(Path.cwd() / "link"), "")


def test_a_key_in_the_environment_passes_through(job_environment):
    variables, _ = job_environment(HUSHRING_KEY=GOOD.decode())
    assert variables["HUSHRING_KEY"] == GOOD.decode() and "HUSHRING_KEY_FILE" not in variables


# As torchrun does, it starts its ranks with no inherited descriptors.
LAUNCHER = """
import os, subprocess
assert "HUSHRING_KEY" not in os.environ and os.stat(os.environ["HUSHRING_KEY_FILE"]).st_mode & 0o077 == 0
for rank in range(3):
    subprocess.run(["cat", os.environ["HUSHRING_KEY_FILE"]], close_fds=True, cwd="/", check=True)
"""
PIPES = {
    "process substitution": 'HUSHRING_KEY_FILE=<(cat job.key) "$@"',
    "standard input": 'cat job.key | HUSHRING_KEY_FILE=/dev/stdin "$@"',
    "named pipe": 'mkfifo fifo; timeout 30 cp job.key fifo & HUSHRING_KEY_FILE=fifo "$@"',
    "open descriptor": 'HUSHRING_KEY_FILE=/dev/fd/7 "$@" 7<job.key',
    "nested runs": 'cat job.key | HUSHRING_KEY_FILE=/dev/stdin "$1" run -- "$@"',
}


@pytest.mark.parametrize("script", PIPES.values(), ids=PIPES)
def test_every_rank_can_read_a_key_that_came_from_a_pipe(key, script):
    command = ["bash", "-c", script, "bash", HUSHRING, "run", "--", sys.executable, "-c", LAUNCHER]
    result = subprocess.run(command, capture_output=True, timeout=60)
    assert (result.returncode, result.stderr, result.stdout) == (0, b"", key.read_bytes() * 3)
