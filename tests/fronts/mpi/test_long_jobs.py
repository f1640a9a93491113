"""What `make test-mpi` adds: others' programs, Fortran, GPUs, threads, limits and mistakes."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from launching import MPI, RANK, SEALED, require_done, require_taken

from harness.keys import keygen
from harness.paths import BUILD, ON_GPU

HERE = Path(__file__).parent
OWN_RANK = "${OMPI_COMM_WORLD_RANK:-$PMI_RANK}"


@pytest.mark.skipif(MPI != "openmpi", reason="Debian builds hpcc for Open MPI only")
def test_hpcc_verifies(job, tmp_path):
    (tmp_path / "hpccinf.txt").write_text(
        Path("/usr/share/doc/hpcc/examples/_hpccinf.txt").read_text().replace("1000 ", "300 ")
    )
    outcome = job(*SEALED, "env", "--chdir", tmp_path, "hpcc")
    assert outcome.statuses[0] == 0
    report = (tmp_path / "hpccoutf.txt").read_text()
    results = dict(re.findall(r"^(\w+)=(.*)", report, re.MULTILINE))
    assert (results["Success"], results["CommWorldProcs"], results["MPIRandomAccess_Errors"]) == ("1", "4", "0")
    assert float(results["MPIFFT_maxErr"]) < 1e-12
    assert "PASSED" in report and "FAILED" not in report
    assert len(outcome.counters) == 4 and all(each["collectives"] > 100 for each in outcome.counters)
    assert len(outcome.open_ports()) == 1


def test_mpi4py_works(job, tmp_path):
    markers = {"pickle": b"MARKER-pickle", "buffer": b"MARKER-buffer"}
    library = {"openmpi": "libmpi.so.40", "mpich": "libmpich.so.12"}[MPI]
    variables = {"PYTHONPATH": BUILD / "tests/mpi4py", "MPI4PY_LIBMPI": library, "LD_LIBRARY_PATH": tmp_path}
    # The wheel asks for MPICH by its usual name, which Debian has changed.
    found = subprocess.check_output(["cc", "-print-file-name=libmpich.so.12"], text=True)
    (tmp_path / "libmpi.so.12").symlink_to(found.strip())
    assert job(sys.executable, HERE / "mpi4py_rank.py", "quit", **variables).shows(markers) == set(markers)
    outcome = job(*SEALED, sys.executable, HERE / "mpi4py_rank.py", **variables)
    require_taken(outcome)
    assert outcome.shows(markers) == set()


@pytest.mark.parametrize(("binding", "request_type"), [("mpi", "integer"), ("mpi_f08", "type(MPI_Request)")])
def test_fortran_reaches_the_executor(job, tmp_path, binding, request_type):
    macros = [f"-DBINDING={binding}", f"-DREQUEST={request_type}"]
    subprocess.run([f"mpifort.{MPI}", "-cpp", *macros, HERE / "sums.f90", "-o", tmp_path / "sums"], check=True)
    require_taken(job(*SEALED, tmp_path / "sums"))


@pytest.mark.parametrize(("engine", "on_device"), [("auto", 3), ("host", 0)])
def test_buffers_may_be_on_a_gpu_on_some_ranks(job, engine, on_device):
    outcome = job(*SEALED, ON_GPU, "--", RANK, "gpu", "threads", HUSHRING_ENGINE=engine, HUSHRING_ALGO="rd")
    require_taken(outcome)
    assert sum(each["sealed_bytes_device"] > 0 for each in outcome.counters) == on_device


@pytest.mark.parametrize("setting", ["HUSHRING_ALGO=ml-rs", "HUSHRING_ALGO=bruck", "HUSHRING_ALLREDUCE=hear"])
def test_the_settings_choose_the_method(job, setting):
    outcome = job("env", setting, *SEALED, RANK, "types")
    require_taken(outcome)
    assert any(each["masked_bytes"] for each in outcome.counters) == ("hear" in setting)


def test_mpis_file_requests_progress_beside_ours(job):
    require_done(job(*SEALED, RANK, "files"))  # ROMIO has reductions of its own


def test_another_profiling_tool_stays_in_front(job, tmp_path):
    source = """#include <mpi.h>
#include <stdio.h>
int MPI_Allreduce(const void* input, void* output, int count, MPI_Datatype type, MPI_Op op, MPI_Comm comm) {
  puts("the tool has seen it");
  return PMPI_Allreduce(input, output, count, type, op, comm);
}"""
    tool = tmp_path / "libtool.so"
    subprocess.run([f"mpicc.{MPI}", "-shared", "-fPIC", "-o", tool, "-xc", "-"], input=source, text=True, check=True)
    outcome = job("env", f"LD_PRELOAD={tool}", *SEALED, RANK, "markers")
    require_taken(outcome)
    assert outcome.log.count("the tool has seen it") == 4


def test_past_the_limit_on_communicators_mpi_reduces(job):
    require_taken(job(*SEALED, RANK, "many"))


def test_without_the_profiling_library_mpi_is_still_sealed(job, tmp_path):
    shutil.copytree(BUILD / "bin", tmp_path / "bin")
    shutil.copytree(BUILD / "lib", tmp_path / "lib", ignore=shutil.ignore_patterns(f"libhushring-{MPI}-*", "*.a"))
    outcome = job(tmp_path / "bin/hushring", *SEALED[1:], RANK, "markers")
    require_done(outcome)
    assert re.search(
        rf"MPI is sealed, but runs its reductions itself: .*libhushring-{MPI}-.* was not built", outcome.log
    )
    assert outcome.shows({"any": b"MARKER-"}) == set()


@pytest.mark.skipif(MPI != "openmpi", reason="only Open MPI has components")
def test_an_unknown_collective_component_stops_the_job(job, tmp_path):
    component = tmp_path / "mca_coll_offload.so"
    subprocess.run(["cc", "-shared", "-xc", "/dev/null", "-o", component], check=True)
    outcome = job("env", f"LD_PRELOAD={component}", *SEALED, RANK, "markers")
    assert outcome.statuses[0] and "Leave it out with OMPI_MCA_coll=^offload" in outcome.log


def differing_on_rank_3(setting):
    return ["sh", "-c", f'[ {OWN_RANK} != 3 ] || export {setting}; exec "$@"', "sh"]


def test_where_ranks_cannot_join_mpi_reduces(job):
    outcome = job(*differing_on_rank_3("HUSHRING_ALGO=ring"), *SEALED, RANK, "markers", "persistent")
    require_done(outcome)
    assert outcome.log.count("a communicator could not be made for its reductions") == 1
    assert "HUSHRING_ALGO" in outcome.log
    assert outcome.shows({"any": b"MARKER-"}) == set()


def test_a_rank_without_the_profiling_library_is_an_error_and_no_hang(job):
    outcome = job(*differing_on_rank_3("HUSHRING_MPI=guard"), *SEALED, RANK, "markers", HUSHRING_TIMEOUT=5)
    assert outcome.statuses[0] and "not every rank has started Hushring's MPI library" in outcome.log


def test_a_rank_with_another_key_gets_nothing(job, tmp_path):
    other = differing_on_rank_3(f"HUSHRING_KEY_FILE={keygen(tmp_path / 'other.key')}")
    outcome = job(*other, *SEALED, RANK, "markers", HUSHRING_TIMEOUT=5)
    assert outcome.statuses[0] and "is done" not in outcome.log
    assert "the guarded connection" in outcome.log
    assert outcome.shows({"any": b"MARKER-"}) == set()


@pytest.mark.skipif(MPI != "mpich", reason="only MPICH's own library dials its launcher")
def test_a_launchers_port_stays_open(job):
    require_taken(job(*SEALED, RANK, "markers", options=["-pmi-port"]))


@pytest.mark.skipif(MPI != "mpich", reason="Debian has only MPICH as a static library")
def test_a_static_mpi_is_refused(job, tmp_path):
    source = "int MPI_Init(void*, void*); int main(void) { return MPI_Init(0, 0); }"
    libraries = ["-l:libmpich.a", "-lucp", "-lucs", "-lhwloc", "-lm"]
    subprocess.run(["cc", "-xc", "-", "-o", tmp_path / "static", *libraries], input=source, text=True, check=True)
    outcome = job(*SEALED, tmp_path / "static")
    assert outcome.statuses[0] and "has MPI linked in statically" in outcome.log
    outcome = job(*SEALED, "sh", "-c", tmp_path / "static")
    assert outcome.statuses[0] and "hushring-cannot-seal-an-MPI-that-is-static" in outcome.log


# Its last sender lingers, so that its peer ends first. Only MPICH can compile it, and CI has none.
SESSIONS = r"""#include <mpi.h>
#include <stdio.h>
#include <unistd.h>

int main(void) {
  MPI_Session outer = MPI_SESSION_NULL, inner = MPI_SESSION_NULL;
  MPI_Group group = MPI_GROUP_NULL;
  MPI_Comm comm = MPI_COMM_NULL;
  int rank = 0, total = 0;
  char marker[] = "MARKER-session";
  MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &outer);
  MPI_Group_from_session_pset(outer, "mpi://WORLD", &group);
  MPI_Comm_create_from_group(group, "test", MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &comm);
  MPI_Comm_rank(comm, &rank);
  if (rank == 1) {  // ending a session that is not the last waits for nobody
    MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &inner);
    MPI_Session_finalize(&inner);
  }
  MPI_Allreduce(&rank, &total, 1, MPI_INT, MPI_SUM, comm);
  if (rank == 0) MPI_Recv(marker, sizeof marker, MPI_CHAR, 3, 0, comm, MPI_STATUS_IGNORE);
  if (rank == 3) {
    MPI_Send(marker, sizeof marker, MPI_CHAR, 0, 0, comm);
    usleep(300000);
  }
  MPI_Comm_free(&comm);
  MPI_Group_free(&group);
  MPI_Session_finalize(&outer);
  printf("rank %d is done, with 0 to take\n", rank);
  return total != 6;
}
"""


@pytest.mark.skipif(MPI != "mpich", reason="Debian's Open MPI has no sessions")
def test_a_program_with_only_sessions_is_sealed_and_ends(job, tmp_path):
    subprocess.run([f"mpicc.{MPI}", "-o", tmp_path / "sessions", "-xc", "-"], input=SESSIONS, text=True, check=True)
    outcome = job(*SEALED, tmp_path / "sessions")
    require_taken(outcome)
    assert outcome.shows({"any": b"MARKER-"}) == set()
