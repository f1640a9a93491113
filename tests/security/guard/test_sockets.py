"""A guarded socket behaves as the TCP socket that it stands for, up to the end of its process."""

import errno
import os
import resource
import signal
import socket
import subprocess
import time

import behaviours
import pytest

from harness.guard import GUARD, PYTHONS_SOCKETS, failing, fill, guarded, in_child, port_of, receive_all, run
from harness.paths import TEST_BIN, TEST_LIB
from harness.processes import MIB
from harness.waiting import PATIENCE

SEAL = {"HUSHRING_SEAL": PYTHONS_SOCKETS}
WAYS = {
    "clear": {"LD_PRELOAD": None},
    "preload": SEAL,
    "dlopen": SEAL | {"LD_PRELOAD": None, "HUSHRING_REKEY_BYTES": "1M"},
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", [each.__name__ for each in behaviours.ALL])
def test_behaviour(name, way):
    if name == "both_families_and_the_wildcard" and not socket.has_dualstack_ipv6():
        pytest.skip("this machine has no IPv6")
    printed = run(behaviours.check, name, way, **WAYS[way])
    assert printed == "" or "death" in name or "does_not_read" in name


def pattern(size):
    return (bytes(range(251)) * (size // 251 + 1))[:size]


def start_writer(listener, size, ending, **variables):
    command = [TEST_BIN / "guard_writer", str(port_of(listener)), str(size), ending]
    return subprocess.Popen(command, env=guarded(HUSHRING_SEAL="guard_writer", **variables))


def read_from_writer(ending):
    listener = socket.create_server(("127.0.0.1", 0))
    for size in (1, 700_000, 12 * MIB):
        writer, data = start_writer(listener, size, ending), b""
        accepted = listener.accept()[0]
        time.sleep(0.1)  # so that every buffer on the way is full
        if ending == "exec":
            with failing(errno.ECONNRESET):
                while more := accepted.recv(MIB):
                    data += more
        else:
            data = receive_all(accepted)
        assert data == pattern(size) and writer.wait() == 0


@pytest.mark.parametrize("ending", ["return", "close", "_exit", "handler", "destructor", "stdio", "exec"])
def test_what_a_process_wrote_arrives_however_it_ends(ending):
    printed = run(read_from_writer, ending, **SEAL)
    assert printed == "" or ending == "exec"


@pytest.mark.parametrize("scene", ["exit", "cancel"])
def test_threads_in_socket_calls_do_not_change_the_status(scene):
    for _ in range(5):
        subprocess.run(
            [TEST_BIN / "guard_threads", scene], env=guarded(HUSHRING_SEAL="program"), check=True, timeout=PATIENCE
        )


def test_another_preloaded_library_may_call_back():
    run(behaviours.check, "half_close", "preload", LD_PRELOAD=f"{GUARD}:{TEST_LIB}/libguard_spy.so", **SEAL)


def exit_with_both_ways_full():
    behaviours.sealed = True
    for end in behaviours.pair():
        fill(end)
        end.detach()


def test_ends_that_exit_together_do_not_wait_for_each_other():
    assert run(exit_with_both_ways_full, HUSHRING_TIMEOUT=100_000, **SEAL) == ""


def half_close_after_the_writers_exit():
    listener = socket.socket()
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    listener.bind(("127.0.0.1", 0))
    listener.listen()
    writer, accepted = start_writer(listener, size := 1_500_000, "return"), listener.accept()[0]
    time.sleep(1.5)
    accepted.shutdown(socket.SHUT_WR)
    assert receive_all(accepted) == pattern(size) and writer.wait() == 0


def test_an_exit_waits_for_a_slow_reader_whose_close_would_reset_the_socket():
    assert run(half_close_after_the_writers_exit, **SEAL) == ""


def write_while_connecting():
    def write(closes):
        early = socket.socket()
        early.setblocking(False)
        early.connect_ex(listener.getsockname())
        assert early.send(b"early") == 5
        early.close() if closes else early.detach()

    listener = socket.create_server(("127.0.0.1", 0))
    listener.settimeout(PATIENCE)
    write(True)
    assert os.waitpid(in_child(lambda: write(False)), 0)[1] == 0
    assert [receive_all(listener.accept()[0]) for _ in range(2)] == [b"early"] * 2


def test_bytes_that_were_taken_during_connect_arrive():
    assert run(write_while_connecting, **SEAL) == ""


def accept_under_the_guards_numbers():
    resource.setrlimit(resource.RLIMIT_NOFILE, (4096, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    listener = socket.create_server(("127.0.0.1", 0))
    for skipped in range(6):
        client, held = socket.create_connection(listener.getsockname()), [os.dup(0)]
        while held[-1] < 1024:
            held.append(os.dup(0))
        os.close(held.pop())
        held += [os.dup(0) for _ in range(skipped)]
        accepted = listener.accept()[0]
        assert os.waitpid(in_child(accepted.getpeername), 0)[1] == 0
        for number in (*held, client.detach(), accepted.detach()):
            os.close(number)


def test_a_child_keeps_an_accepted_socket_whose_number_the_guard_has_used():
    run(accept_under_the_guards_numbers, **SEAL)


def never_read():
    listener = socket.socket()
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    listener.bind(("127.0.0.1", 0))
    listener.listen()
    if in_child(lambda: fill_and_exit(listener.getsockname())):
        assert os.wait()[1] == 0
    with failing(errno.ECONNRESET):
        receive_all(listener.accept()[0])


def fill_and_exit(address):
    fill(connection := socket.create_connection(address))
    connection.detach()


def test_an_exit_gives_up_on_a_peer_that_never_reads_and_both_learn_of_the_loss():
    printed = run(never_read, HUSHRING_TIMEOUT=2, **SEAL)
    assert "the peer has not read its last bytes within HUSHRING_TIMEOUT" in printed


def outlive_killed_peer():
    listener = socket.create_server(("127.0.0.1", 0))
    writer = start_writer(listener, 1 << 40, "return")
    accepted = listener.accept()[0]
    accepted.shutdown(socket.SHUT_WR)
    accepted.recv(1)
    writer.kill()
    with failing(errno.ECONNRESET):
        receive_all(accepted)


def test_a_killed_peer_is_an_error_and_not_an_end_even_after_a_half_close():
    assert "ended without an authentic close" in run(outlive_killed_peer, **SEAL)


def dial_stopped_listener():
    reader, writer = socket.socketpair()

    def listen():
        listener = socket.create_server(("127.0.0.1", 0))
        writer.send(b"%d" % port_of(listener))
        os.kill(os.getpid(), signal.SIGSTOP)
        listener.accept()[0].sendall(b"awake")

    child = in_child(listen)
    address = ("127.0.0.1", int(reader.recv(9)))
    os.waitpid(child, os.WUNTRACED)
    with failing(errno.ETIMEDOUT):
        socket.create_connection(address)

    waiting = socket.socket()
    waiting.setblocking(False)
    assert [waiting.connect_ex(address) for _ in range(2)] == [errno.EINPROGRESS, errno.EALREADY]
    with failing(errno.ENOTCONN):
        waiting.getpeername()
    waiting.close()

    # A signal interrupts the call, and the connection goes on.
    signal.signal(signal.SIGALRM, lambda *_: os.kill(child, signal.SIGCONT))
    signal.setitimer(signal.ITIMER_REAL, 0.1)
    assert receive_all(socket.create_connection(address)) == b"awake"
    assert os.waitpid(child, 0)[1] == 0


def test_a_stopped_listener_is_waited_for_up_to_the_time_out():
    assert "did not finish the handshake within HUSHRING_TIMEOUT" in run(
        dial_stopped_listener, HUSHRING_TIMEOUT=2, **SEAL
    )


def use_up_descriptors(hard):
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, hard))
    listener, ends = socket.create_server(("127.0.0.1", 0)), []
    listener.settimeout(PATIENCE)
    try:
        while len(ends) < 120:
            ends.append(socket.create_connection(listener.getsockname()))
            ends.append(listener.accept()[0])
    except OSError as error:
        assert hard == 128 and error.errno in (errno.EMFILE, errno.ETIMEDOUT), error
    else:
        assert hard > 128
    ends.clear()
    time.sleep(0.2)
    socket.create_connection(listener.getsockname())


@pytest.mark.parametrize("hard", [128, 1024])
def test_the_guards_descriptors_come_from_above_the_soft_limit_and_running_out_is_an_error(hard):
    run(use_up_descriptors, hard, HUSHRING_TIMEOUT=2, **SEAL)


def open_nothing():
    listener = socket.socket()
    with failing(errno.EACCES):
        listener.listen()
    assert listener.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN) == 0
    with failing(errno.EACCES):
        socket.create_connection(("127.0.0.1", 1))


@pytest.mark.parametrize(
    ("variables", "cause"),
    [({"HUSHRING_KEY": None}, "HUSHRING_KEY_FILE"), ({"HUSHRING_GUARD": "maybe"}, "must be on or off")],
)
def test_a_bad_setting_opens_no_socket(variables, cause):
    assert run(open_nothing, **variables, **SEAL).count(cause) == 1
