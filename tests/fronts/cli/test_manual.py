"""The manual's commands, links, messages and defaults, against the product."""

import os
import re
import subprocess

import pytest

from harness.paths import BUILD, ROOT

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_make_targets_exist(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in anchors(target), file
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert set(re.findall(r"(?:^|`)make ([a-z-]+)(?=[`\n]|  | [A-Z]+=)", page.read_text(), re.MULTILINE)) <= set(
        targets
    )


def test_the_readmes_commands_start_a_job_on_the_plugin(tmp_path):
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    [commands] = (block for block in blocks if "hushring run" in block)
    (tmp_path / "torchrun").write_text('#!/bin/sh\necho "$1 on $NCCL_NET with $HUSHRING_KEY_FILE"\n')
    (tmp_path / "torchrun").chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path}:{BUILD}/bin:{os.environ['PATH']}", "NCCL_SOCKET_IFNAME": "lo"}
    output = subprocess.check_output(["bash", "-ec", commands], env=environment, text=True)
    assert f"train.py on hushring with {tmp_path}/job.key" in output


def test_the_product_has_every_message_that_troubleshooting_lists():
    source = re.sub(r'"\s+"', "", "".join(path.read_text() for path in ROOT.glob("src/**/*.[ch]*")))
    messages = re.findall(r"^\| `([^`]+)` \|", (ROOT / "docs/guide/troubleshooting.md").read_text(), re.MULTILINE)
    assert len(messages) > 20
    assert [message for message in messages if message not in source] == []


def test_every_default_in_the_settings_table_is_accepted(hushring, key):
    table = (ROOT / "docs/reference/settings.md").read_text()
    defaults = dict(re.findall(r"^\| `(HUSHRING_\w+)` \| `([^`]+)` \|", table, re.MULTILINE))
    assert len(defaults) > 10
    result = hushring("run", "--", "true", HUSHRING_KEY_FILE=key, **defaults)
    assert (result.returncode, result.stderr) == (0, "")
    for name in defaults:
        assert name in hushring("run", "--", "true", HUSHRING_KEY_FILE=key, **{name: "?"}).stderr
