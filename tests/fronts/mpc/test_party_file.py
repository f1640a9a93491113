"""The party file, as people write it and get it wrong."""

import json
from pathlib import Path

import pytest

from harness import transports
from harness.processes import free_address

PARTY = "mpc_party14"


def join(parties, number, **keywords):
    parties.start(PARTY, number, "join", -1, **keywords)


def test_an_editor_may_add_a_byte_order_mark_comments_and_spaces(parties):
    content = parties.describe(2)
    del content["parties"][0]["name"]
    content["parties"][1]["public_key"] += "\n"
    content["address"] += " "
    text = "\ufeff// ours\n" + json.dumps(content, indent="\t", sort_keys=True) + "\n\n"
    Path("edited.json").write_bytes(text.replace("\n", "\r\n").encode())
    join(parties, 0)
    join(parties, 1, file="edited.json")
    assert parties.finish() == ([0, 0], ["party 0 of 2 is done\n", "party 1 of 2 is done\n"])


def test_the_stages_of_a_party_share_its_port(parties):
    content = parties.describe(2)
    content["parties"][0]["address"] = content.pop("address")
    content["parties"][1]["address"] = free_address()
    Path("parties.json").write_text(json.dumps(content))
    for number, party in enumerate(content["parties"]):
        parties.start(PARTY, number, "padding", -1, -1, -1, HUSHRING_PORTS=party["address"].split(":")[1])
    assert parties.finish()[0] == [0, 0]


@pytest.mark.parametrize("transport", ["verbs", "ucx"])
def test_a_party_with_an_address_takes_tcp_whatever_its_transport(parties, transport):
    content = parties.describe(2)
    content["parties"][1]["address"] = free_address()
    Path("parties.json").write_text(json.dumps(content))
    parties.start(PARTY, 0, "padding", -1, HUSHRING_TRANSPORT="tcp")
    parties.start(PARTY, 1, "padding", -1, **transports.variables(transport))
    assert parties.finish()[0] == [0, 0]
    assert parties.counters(1)["transport"] == transport


def test_a_bad_file_is_refused_by_its_cause_and_shows_no_secret(parties):
    good = parties.describe(2)
    text, (first, second) = json.dumps(good, indent=2), good["parties"]
    secret = Path("1.key").read_text().strip()
    cases = [
        ("", "is empty"),
        (secret, "is not JSON in UTF-8"),
        (text.replace(second["public_key"] + '"', secret), "is not JSON in UTF-8: parse error at line"),
        (text.encode("utf-16"), "save it as UTF-8"),
        (text + text, "is not JSON"),
        ("[" * 100_000, "nested too deeply"),
        ("[" + "{}," * 300_000, "has more than 4096 objects"),
        (" " * 2**20 + text, "is larger than"),
        ([first, second], "is not a JSON object"),
        ({"party_ips": []}, 'needs "version": 1'),
        (good | {"version": "1"}, 'needs "version": 1, as a number'),
        (good | {"version": 2, "more": 0}, "has version 2, and Hushring"),
        (good | {"adress": ""}, 'unknown field "adress"; the fields are "version", "address", "parties"'),
        (good | {secret: ""}, "unknown field with a long name"),
        (good | {"address": None}, 'needs "address", as a string'),
        (good | {"address": "127.0.0.1"}, "party 0's HOST:PORT"),
        (good | {"parties": [first]}, "a list of two or more"),
        (good | {"parties": {"a": first, "b": second}}, "a list of two or more"),
        (good | {"parties": [first, second["public_key"]]}, "party 1 must be as in"),
        (good | {"parties": [first, {"name": "bob"}]}, 'party 1 needs "public_key"'),
        ({"version": 1, "parties": [first, second | {"address": "b:1"}]}, "at its top or for party 0"),
        (good | {"parties": [first, second | {"port": 1}]}, 'party 1 has an unknown field "port"'),
        (good | {"parties": [first, second | {"address": 29601}]}, 'party 1 needs "address", as a string'),
        *(
            (good | {"parties": [first, second | {"address": wrong}]}, 'party 1: "address" must be its HOST:PORT')
            for wrong in ("", "bob", "bob:0", "bob:65536", "fd00::2:29601", "tcp://bob:29601", secret)
        ),
        (good | {"parties": [first, second | {"address": good["address"]}]}, "party 1 has the same address as party 0"),
        (good | {"parties": [each | {"address": "b:1"} for each in (first, second)]}, "the same address as party 0"),
        (good | {"parties": [first, {"public_key": secret}]}, "party 1's public key does not begin with"),
        (good | {"parties": [first, {"public_key": second["public_key"][:-2]}]}, "party 1's public key is garbled"),
        (good | {"parties": [first, first]}, "party 1 has the same public key as party 0"),
        (text.replace('"name": "party 1"', '"public_key": ""'), 'has the field "public_key" twice'),
    ]
    for content, cause in cases:
        written = content if isinstance(content, str | bytes) else json.dumps(content)
        Path("bad.json").write_bytes(written if isinstance(written, bytes) else written.encode())
        join(parties, 0, file="bad.json")
        (status,), (output,) = parties.finish()
        assert status == 1
        assert "bad.json" in output
        assert cause in output
        assert secret[:8] not in output


def test_the_number_and_the_key_must_be_in_the_file(parties):
    parties.describe(2)
    join(parties, 2, key="0.key")
    join(parties, -1, key="0.key")
    join(parties, 0, key="1.key")
    join(parties, 0, file="absent.json")
    statuses, outputs = parties.finish()
    assert statuses == [1] * 4
    assert "lists parties 0 to 1, and this is party 2" in outputs[0]
    assert "lists parties 0 to 1, and this is party -1" in outputs[1]
    assert "is not the one listed for rank 0" in outputs[2]
    assert "cannot open absent.json" in outputs[3]
