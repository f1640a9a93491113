import json

import pytest
from programs import run, run_together

from harness import transports
from harness.keys import new_key
from harness.paths import ON_GPU, PERF, TEST_LIB
from harness.processes import free_port

FEW = ["-n", 1, "-w", 0]
SMALL_POOL = {"HUSHRING_POOL_BYTES": "16M"}


def rows(result, status=0):
    assert result.returncode == status
    return [line.split() for line in result.stdout.splitlines() if not line.startswith("#")]


def counters(folder):
    return [json.loads(path.read_text()) for path in folder.glob("*.stats")]


def test_pingpong_prints_the_columns_of_nccl_tests_and_the_same_as_json(tmp_path):
    result = run(PERF, "pingpong", "-b", 0, "-e", "1M", "-f", 32, "-n", 3, "-J", tmp_path / "out.json")
    table, document = rows(result), json.loads((tmp_path / "out.json").read_text())
    assert "size count type redop root time algbw busbw #wrong" in " ".join(result.stdout.split())
    assert [int(row[0]) for row in table] == [0, 0, 32, 1024, 32768, 1048576]  # one byte is no float
    for row, entry in zip(table, document["results"], strict=True):
        figures = entry["out_of_place"]
        assert row[:5] == [str(entry["size"]), str(entry["size"] // 4), "float", "none", "-1"]
        assert float(row[5]) == pytest.approx(figures["time"], abs=0.51)
        assert figures["alg_bw"] == pytest.approx(entry["size"] / figures["time"] / 1e3)
        assert row[8] == "0"
    assert document["out_of_bounds"] == {"count": 0, "okay": True}


def test_bandwidth_seals_every_byte_of_many_pairs(tmp_path):
    sizes = ["-b", 100_000, "-e", 300_000, "-i", 200_000, "-n", 20, "-w", 2, "-c", 3, "-d", "int8"]
    stats = {"HUSHRING_STATS_FILE": f"{tmp_path}/%p.stats"}
    result = run(PERF, "bandwidth", "--ranks-per-node", 2, *sizes, "-J", tmp_path / "out.json", **stats)
    assert [row[8] for row in rows(result)] == ["0", "0"]
    assert sorted(rank["sealed_bytes_host"] for rank in counters(tmp_path)) == [0, 0, 25 * 400_000, 25 * 400_000]
    figures = json.loads((tmp_path / "out.json").read_text())["results"][0]["out_of_place"]
    assert figures["bus_bw"] == 2 * figures["alg_bw"]


def test_unchecked_results_are_not_called_right():
    result = run(PERF, "bandwidth", "-e", 64, "-c", 0, "-d", "all")
    assert [row[8] for row in rows(result)] == ["N/A"] * 10
    assert "not checked" in result.stdout


@pytest.mark.parametrize("mode", ["pingpong", "bandwidth"])
def test_device_buffers_are_sealed_by_the_kernel(mode, tmp_path):
    stats = {"HUSHRING_STATS_FILE": f"{tmp_path}/%p.stats"}
    result = run(ON_GPU, "--", PERF, mode, "--device", "-b", 40, "-e", 40_000, "-f", 1000, *FEW, **stats, **SMALL_POOL)
    assert [row[8] for row in rows(result)] == ["0", "0"]
    ranks = counters(tmp_path)
    assert max(rank["sealed_bytes_device"] for rank in ranks) == 2 * 40_040
    assert [rank["sealed_bytes_host"] for rank in ranks] == [0, 0]


def test_device_buffers_are_staged_on_the_gpu_over_verbs(tmp_path):
    variables = (
        {"HUSHRING_STATS_FILE": f"{tmp_path}/%p.stats"} | transports.variables("verbs") | transports.gpu_direct()
    )
    rows(run(ON_GPU, "--", PERF, "bandwidth", "--device", "-b", 40_000, "-e", 40_000, *FEW, **variables, **SMALL_POOL))
    assert [rank["staged_bytes_device"] for rank in counters(tmp_path)] == [2 * 40_000] * 2


def test_nccl_runs_socket_beside_the_plugin(tmp_path):
    stats = {"HUSHRING_STATS_FILE": f"{tmp_path}/%p.stats"}
    options = ["-e", "4K", "-d", "bfloat16", "-o", "avg", "-J", tmp_path / "out.json"]
    [row] = rows(run(ON_GPU, "--", PERF, "nccl", *options, *FEW, **stats, **SMALL_POOL))
    assert row[:4] == ["4096", "2048", "bfloat16", "avg"]
    assert row[8] == row[12] == "0"
    assert set(json.loads((tmp_path / "out.json").read_text())["average_bus_bandwidth"]) == {"socket", "hushring"}
    ranks = counters(tmp_path)
    assert len(ranks) == 2  # the processes of the Socket column never load the plugin
    assert all(rank["messages_sent"] > 0 for rank in ranks)


def test_wrong_results_are_counted_and_fail_the_run():
    faulty = TEST_LIB / "libshort_nccl.so"
    result = run(
        ON_GPU, "--", PERF, "nccl", "--nccl", faulty, "--net", "hushring", "-e", 256, *FEW, HUSHRING_ENGINE="host"
    )
    [row] = rows(result, status=1)
    assert row[8] == row[12] == "6"  # three at each of two ranks, out of place and in place
    assert "Out of bounds values : 12 FAILED" in result.stdout


LAUNCHERS = {
    "torchrun": "RANK={rank} WORLD_SIZE=2 LOCAL_RANK=0 LOCAL_WORLD_SIZE=1 MASTER_ADDR=127.0.0.1",
    "openmpi": "OMPI_COMM_WORLD_RANK={rank} OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_RANK={rank} "
    "OMPI_COMM_WORLD_LOCAL_SIZE=2",
    "mpich": "PMI_RANK={rank} PMI_SIZE=2 MPI_LOCALRANKID={rank} MPI_LOCALNRANKS=2",
    "slurm": "SLURM_PROCID={rank} SLURM_NTASKS=2 SLURM_STEP_NUM_TASKS=2",
}


def launch(launcher, options=((), ()), keys=None):
    port, keys = free_port(), keys or [new_key()] * 2

    def variables(rank):
        own = dict(word.split("=") for word in LAUNCHERS[launcher].format(rank=rank).split())
        own |= {"MASTER_PORT": str(port - 2)} if "MASTER_ADDR" in own else {"HUSHRING_RENDEZVOUS": f"127.0.0.1:{port}"}
        return own | {"HUSHRING_KEY": keys[rank], "HUSHRING_TIMEOUT": "20"}

    return run_together(*(([PERF, "pingpong", "-e", 64, *options[rank]], variables(rank)) for rank in (0, 1)))


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_ranks_come_from_a_launcher(launcher):
    first, second = launch(launcher)
    assert [row[8] for row in rows(first)] == ["0"]
    assert (second.returncode, second.stdout) == (0, "")


def test_launched_ranks_must_agree_and_need_one_key():
    for cause, ranks in (
        ("was given other options", launch("torchrun", options=((), ("-n", 5)))),
        ("HUSHRING_KEY", launch("torchrun", keys=["", ""])),
        ("fingerprint", launch("torchrun", keys=[new_key(), new_key()])),
    ):
        assert [rank.returncode for rank in ranks] == [1, 1]
        assert cause in ranks[0].stderr + ranks[1].stderr


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("alltoall", "alltoall not in"),
        ("allreduce --algo tree", "tree not in"),
        ("allgather --algo ring", "--algo is for allreduce"),
        ("broadcast -r 2", "there are 2 ranks"),
        ("pingpong -b 1X", "must be a size"),
        ("pingpong -b 2K -e 1K", "is more than -e"),
        ("pingpong -i 0", "-i must not be 0"),
        ("pingpong -n 0", "not in range"),
        ("pingpong -d fp4", "must be int8, "),
        ("pingpong -o xor", "must be sum, "),
        ("pingpong --nodes 3", "an even number of ranks"),
        ("pingpong --nodes 200 --ranks-per-node 2", "over the limit of 256"),
        ("pingpong -J /nonexistent/out.json", "cannot write /nonexistent/out.json"),
    ],
)
def test_bad_options_are_named(words, cause):
    result = run(PERF, *words.split())
    assert result.returncode in (1, 2)
    assert cause in result.stderr
    assert result.stdout == ""
