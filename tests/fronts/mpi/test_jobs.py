"""Unmodified programs between two nodes: what the link shows, and what runs on the executor."""

import pytest
from launching import MPI, RANK, SEALED, require_done, require_taken

MARKERS = {kind: f"MARKER-{kind} ".encode() for kind in ["send", "bcast", "allreduce", "scan", "put"]}
# What a cluster with InfiniBand would set.
FOR_RDMA = {
    "openmpi": {"options": ["--mca", "pml", "ucx", "--mca", "btl", "^tcp,vader", "--mca", "osc", "ucx"]},
    "mpich": {"UCX_TLS": "rc,sm", "UCX_NET_DEVICES": "mlx5_0:1"},
}


def test_the_capture_shows_every_marker_without_the_command(job):
    # Debian turns off the one-sided component that works over TCP.
    outcome = job(RANK, "markers", "quit", options=["--mca", "osc", "^ucx"] * (MPI == "openmpi"))
    assert outcome.shows(MARKERS) == set(MARKERS)


def test_every_kind_of_call_is_sealed_whatever_network_was_chosen(job):
    outcome = job(*SEALED, RANK, "markers", "late", HUSHRING_MPI="guard", **FOR_RDMA[MPI])
    require_done(outcome)
    assert "hushring: overriding " in outcome.log
    assert outcome.shows(MARKERS) == set()
    assert outcome.bytes() > len(MARKERS) << 16
    assert len(outcome.open_ports()) == 1  # the launcher's
    assert not any(each.get("collectives") for each in outcome.counters)


def test_reductions_run_on_the_executor_by_mpis_rules(job):
    scenarios = ["markers", "types", "others", "completions", "persistent", "progress", "communicators", "failures"]
    outcome = job(*SEALED, RANK, *scenarios, "scrub", "free", "finalize", NCCL_SOCKET_IFNAME=None)
    require_taken(outcome)
    assert outcome.shows(MARKERS) == set()
    assert len(outcome.open_ports()) == 1


@pytest.mark.skipif(MPI != "openmpi", reason="MPICH has nothing that outranks its variables")
def test_a_setting_that_outranks_ours_stops_the_job(job, tmp_path):
    (tmp_path / "openmpi-mca-params-override.conf").write_text("btl = ^openib\n")
    outcome = job(*SEALED, RANK, "markers", OPAL_SYSCONFDIR=tmp_path)
    assert outcome.statuses[0] and "is done" not in outcome.log
    assert 'Open MPI has btl = "^openib", which could send in clear' in outcome.log
    assert outcome.shows(MARKERS) == set()


def test_an_mpi_that_the_guard_cannot_see_does_not_start(job):
    outcome = job(*SEALED, "env", "-u", "LD_PRELOAD", RANK, "markers", "quit")
    assert outcome.statuses[0] and "hushring-cannot-seal-an-MPI-that-is-static-or-has-no-guard" in outcome.log
    assert outcome.shows(MARKERS) == set()
