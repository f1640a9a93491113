"""The evidence of jobs on real NCCL, which no launcher has placed."""

from harness.evidence import report, summaries
from harness.nccl_job import launch, run

STEPS = ["create", "allreduce:40004", "destroy"]


def test_the_first_rank_names_the_set_up_and_the_report_proves_it(tmp_path, key):
    node = {"HUSHRING_KEY_FILE": key}
    ranks = run(tmp_path, [node, node | {"HUSHRING_ENGINE": "host"}], STEPS)
    fingerprint = ranks[0].stats()["key_fingerprint"]
    line = f"cipher aes128-gcm, engine device, transport tcp, guard on, key fingerprint {fingerprint}"
    assert [summaries(rank.log) for rank in ranks] == [[line], []]
    assert all(rank.stats()["covered"] == ["libnccl.so.2"] for rank in ranks)
    found = report(*(rank.stats_file for rank in ranks))
    assert found["ok"] and [(group["engine"], group["ranks"]) for group in found["groups"]] == [
        ("device", [0]),
        ("host", [1]),
    ]
    assert all(group["sent_bytes"] - 40004 >= group["guarded_bytes"] > 0 for group in found["groups"])
    assert {problem["kind"] for problem in report(ranks[0].stats_file)["problems"]} == {"missing_ranks", "missing_peer"}


def test_a_process_with_two_ranks_and_no_guard_is_reported(tmp_path, key):
    node = {"HUSHRING_KEY_FILE": key, "HUSHRING_ENGINE": "host", "HUSHRING_GUARD": "off"}
    [process] = launch(tmp_path, [node], ["create", "destroy"], gpus=2, threads=True)
    found = report(process.stats_file)
    assert process.status == 0 and len(summaries(process.log)) == 1 and "guard off" in summaries(process.log)[0]
    assert (found["ok"], found["problems"], found["ranks_found"]) == (False, [], 2)
    assert {"what": "NCCL's own sockets", "ranks": [0, 1], "other_processes": 0} in found["in_clear"]
