"""Nothing grows or wears out, however much one connection carries and however many come and go."""

import pytest
from footprint import stays_flat

from harness import transports
from harness.environment import SOAK
from harness.node import COMM_ID, together
from harness.processes import KIB, MIB, free_address


def test_one_connection(node):
    total, rekey_bytes = (1 << 40, 100 * MIB) if SOAK else (1 << 29, 50 * KIB)
    both_ends = node(HUSHRING_REKEY_BYTES=rekey_bytes, HUSHRING_SOCKETS=2, HUSHRING_POOL_BYTES="32M")
    ends, parts = both_ends.connect_to_self(), 64 if SOAK else 4

    def carry(part):
        both_ends.pump(*ends, total // parts, part)
        print(f"{(part + 1) * total // parts >> 20} MiB", flush=True)

    stays_flat(carry, [both_ends], parts=parts)
    stats = both_ends.stats()
    print(f"{total} bytes in {stats['messages_received']} messages, with {stats['rekeys'] // 2} rekeys")
    assert stats["sealed_bytes_host"] == stats["opened_bytes_host"] == total
    assert stats["connections"] == 2 and stats["rekeys"] // 2 >= max(total // rekey_bytes, 10_000)


@pytest.mark.parametrize(
    "engine, transport, cycles",
    [
        ("host", "tcp", 10_000 if SOAK else 200),
        ("host", "verbs", 2000 if SOAK else 20),
        ("host", "ucx", 500 if SOAK else 20),
        ("host", "plugin", 500 if SOAK else 20),
        ("device", "tcp", 100 if SOAK else 10),
    ],
)
def test_connections_of_the_plugin(node, engine, transport, cycles):
    both_ends = node(engine=engine, comm_id=None, **transports.variables(transport))
    size = 100_000 if engine == "host" else 1000
    cancels = transport != "plugin"  # NCCL's ABI has no call that ends another plugin's unfinished connect
    stays_flat(lambda _: both_ends.cycle_connections(cycles // 5, COMM_ID, size, cancels), [both_ends], engine=engine)
    stats = both_ends.stats()
    print(f"{cycles} cycles on the {engine} engine over {transport}")
    assert stats["messages_received"] == cycles and stats[f"opened_bytes_{engine}"] > cycles * size // 2


@pytest.mark.parametrize(
    "engine, hosts, masked, cycles",
    [
        ("host", "aab", False, 10_000 if SOAK else 25),
        ("host", "ab", True, 1000 if SOAK else 10),
        ("device", "ab", False, 100 if SOAK else 5),
    ],
)
def test_communicators_of_the_c_api(rank, aggregator, engine, hosts, masked, cycles):
    servers = [aggregator()] if masked else []
    ranks = [rank(engine=engine, **servers[0].clients if masked else {}) for _ in hosts]
    address, each = free_address(), cycles // 5

    def cycle(part):
        together(ranks, "cycle_communicators", lambda i: (address, i, hosts, range(part * each, (part + 1) * each)))

    stays_flat(cycle, ranks, servers, engine=engine)
    stats = ranks[-1].stats()
    print(f"{cycles} communicators of {len(hosts)} ranks on the {engine} engine{', masked' * masked}")
    assert (
        stats["collectives"] >= cycles
        and stats["masked_bytes" if masked else f"opened_bytes_{engine}"] >= 2000 * cycles
    )
