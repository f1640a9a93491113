"""What `--mpi` makes of a user's settings, and of each kind of MPI."""

import random
import re
import shutil
import subprocess
import sys

import pytest

from harness.environment import environment
from harness.paths import BUILD, HUSHRING, TEST_LIB

UCX = "tcp,self,posix,sysv,cma,cuda_copy,rocm_copy"
BTL = "self,vader,tcp"


@pytest.fixture
def run(tmp_path):
    def call(*command, **variables):
        own = environment(**{"HOME": tmp_path, "OPAL_SYSCONFDIR": tmp_path, "UCX_TLS": None} | variables)
        words = [HUSHRING, "run", "--mpi", "--", *command]
        return subprocess.run(words, env=own, cwd=tmp_path, capture_output=True, text=True, timeout=60)

    return call


@pytest.fixture
def chosen(run):
    """The value that a job sees, and whether the command said that it overrode it."""

    def call(name, **variables):
        result = run("printenv", name, **variables)
        assert result.returncode == 0, result.stderr
        return result.stdout.strip(), f"overriding {name}=" in result.stderr

    return call


@pytest.mark.parametrize(
    ("name", "given", "value", "overridden"),
    [
        ("OMPI_MCA_btl", None, BTL, False),
        ("OMPI_MCA_btl", "", BTL, False),
        ("OMPI_MCA_btl", "tcp, self", "tcp,self", False),
        ("OMPI_MCA_btl", "self,vader", "self,vader", False),
        ("OMPI_MCA_btl", "^vader", "self,tcp", False),
        ("OMPI_MCA_btl", "^openib", BTL, False),
        ("OMPI_MCA_btl", "^tcp", BTL, True),
        ("OMPI_MCA_btl", "self,openib", BTL, True),
        ("OMPI_MCA_btl", "self,tcp,unheard", BTL, True),
        ("OMPI_MCA_pml", "ucx", "ob1", True),
        ("OMPI_MCA_pml", "^ucx", "ob1", False),
        ("OMPI_MCA_osc", "ucx", "^ucx,portals4", True),
        ("OMPI_MCA_osc", "pt2pt", "pt2pt", False),
        ("OMPI_MCA_coll", "^han", "^han,hcoll,ucc,fca,portals4", False),
        ("OMPI_MCA_coll", "basic,hcoll", "^hcoll,ucc,fca,portals4", True),
        ("UCX_TLS", "all", UCX, True),
        ("UCX_TLS", "tcp,sm", "tcp,sm", False),
        ("UCX_TLS", "^cma", "tcp,self,posix,sysv,cuda_copy,rocm_copy", False),
        ("UCX_TLS", "^shm", "tcp,self,cuda_copy,rocm_copy", False),
        ("UCX_TLS", "tcp,cuda_ipc", UCX, True),
        ("UCX_NET_DEVICES", "mlx5_0:1,mlx5_1:1", "all", True),
        ("UCX_NET_DEVICES", "eth1", "eth1", False),
        ("FI_PROVIDER", "verbs;ofi_rxm", "tcp", True),
        ("FI_PROVIDER", "tcp;ofi_rxm", "tcp;ofi_rxm", False),
        ("MPIR_CVAR_OFI_USE_PROVIDER", "efa", "tcp", True),
        ("MPIR_CVAR_ENABLE_HCOLL", "1", "0", True),
    ],
)
def test_a_narrower_choice_is_kept_and_another_is_overruled(chosen, name, given, value, overridden):
    assert chosen(name, **{name: given}) == (value, overridden)


def test_a_list_of_btls_beside_another_pml_gets_tcp(chosen):
    assert chosen("OMPI_MCA_btl", OMPI_MCA_pml="ucx", OMPI_MCA_btl="self") == (BTL, True)


def test_no_choice_lets_another_network_in_and_a_second_pass_changes_nothing(chosen):
    generator, sealed = random.Random(18), {"self", "vader", "sm", "tcp", "smcuda"}
    for _ in range(20):
        names = generator.sample([*sorted(sealed), "openib", "uct", "ofi", "", " ", "^"], generator.randint(1, 4))
        value, _ = chosen("OMPI_MCA_btl", OMPI_MCA_btl=generator.choice(["", "^", " ^^"]) + ",".join(names))
        assert set(value.split(",")) <= sealed
        assert chosen("OMPI_MCA_btl", OMPI_MCA_btl=value) == (value, False)


def test_files_count_as_choices(chosen, tmp_path):
    (tmp_path / "openmpi-mca-params.conf").write_text("btl = ^vader\npml = ucx\n")
    assert chosen("OMPI_MCA_btl") == ("self,tcp", False)
    assert chosen("OMPI_MCA_pml") == ("ob1", False)
    (tmp_path / ".openmpi").mkdir()
    (tmp_path / ".openmpi/mca-params.conf").write_bytes(b"# btl = ofi\r\n btl\t= tcp,self # mine\r\nosc=ucx")
    assert chosen("OMPI_MCA_btl") == ("tcp,self", False)
    assert chosen("OMPI_MCA_osc") == ("^ucx,portals4", True)
    (tmp_path / "tuned").write_text('-x A=1 --mca btl "self,sm,tcp"\n')
    assert chosen("OMPI_MCA_btl", OMPI_MCA_mca_base_envar_file_prefix="tuned") == ("self,sm,tcp", False)
    assert chosen("OMPI_MCA_btl", OMPI_MCA_btl="self,vader,tcp") == (BTL, False)
    (tmp_path / "ucx.conf").write_text("UCX_TLS=tcp\n")
    assert chosen("UCX_TLS") == ("tcp", False)


def test_it_needs_the_guard(run):
    result = run("true", HUSHRING_GUARD="off")
    assert result.returncode == 1 and "--mpi needs the guard" in result.stderr


def test_env_prints_the_same():
    lines = subprocess.check_output([HUSHRING, "env", "--mpi"], env=environment(), text=True).splitlines()
    assert {"export HUSHRING_MPI='on'", "export OMPI_MCA_pml='ob1'"} <= set(lines)


def start_other_mpi(run, description, before=""):
    """Finds MPI_Init by dlsym, as Julia does, after undoing what the command has set."""
    program = f"""import ctypes, os
os.environ["UCX_TLS"] = "rc"
del os.environ["FI_PROVIDER"]
mpi = ctypes.CDLL("{TEST_LIB}/libother_mpi.so")
{before}
print("status", mpi.MPI_Init(None, None))"""
    return run(sys.executable, "-Sc", program, DESCRIPTION=description)


@pytest.mark.parametrize(
    ("description", "name"),
    [
        ("Intel(R) MPI Library 2021.11 for Linux* OS\n", "Intel(R) MPI Library 2021.11"),
        ("MVAPICH2 Version      :\t2.3.7\nMVAPICH2 Device : ch3:mrail", "MVAPICH2 Version"),
        ("MPICH Version:\t4.1\nMPICH Device:\tpsp\n", "MPICH Version: 4.1 on psp"),
        ("Open MPI v6.0.0, package: Open MPI", "Open MPI v6.0.0"),
        ("", "libother_mpi.so"),
    ],
)
def test_an_mpi_that_cannot_be_kept_to_tcp_is_refused_by_name(run, description, name):
    result = start_other_mpi(run, description)
    assert result.stdout == "status 16\n"
    assert "cannot be kept to TCP and shared memory" in result.stderr and name in result.stderr


def test_a_program_cannot_undo_the_variables_and_gets_no_library_of_another_release(run):
    result = start_other_mpi(run, "MPICH Version:\t3.9.1\nMPICH Device:\tch4:ofi\n")
    assert f"started with UCX_TLS={UCX} FI_PROVIDER=tcp" in result.stdout and "status 0" in result.stdout
    assert "overriding UCX_TLS=rc" in result.stderr
    assert "libhushring-mpich-3.9.so was not built" in result.stderr


def test_a_program_that_restores_its_environment_after_loading_mpi_can_start_it(run):
    look = "print('interlock', ctypes.c_bool(ctypes.CDLL(None).getenv(b'OMPI_MCA_bml')).value)"
    before = f"{look}; os.environ.update(dict(os.environ)); {look}; mpi.MPI_Init(None, None); {look}"
    result = start_other_mpi(run, "MPICH Version:\t3.9.1\nMPICH Device:\tch4:ofi\n", before)
    assert re.findall(r"interlock (\w+)", result.stdout) == ["False", "True", "False"]


@pytest.mark.parametrize("variable", ['["HUSHRING_GUARD"] = "off"', '["HUSHRING_NO_SEAL"] = "mpi"'])
def test_mpi_does_not_start_once_the_program_has_uncovered_it(run, variable):
    result = start_other_mpi(run, "MPICH Version:\t3.9.1\nMPICH Device:\tch4:ofi\n", "os.environ" + variable)
    assert result.stdout == "status 16\n" and "MPI is stopped, as it would send in clear" in result.stderr


@pytest.mark.skipif(not shutil.which("mpicc"), reason="this machine has no MPI to build for")
def test_the_build_has_a_profiling_library():
    """Without one, the tests of jobs would be left out."""
    assert any(BUILD.glob("lib/libhushring-openmpi-*.so")) or any(BUILD.glob("lib/libhushring-mpich-*.so"))
