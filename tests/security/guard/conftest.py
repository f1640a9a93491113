import subprocess

import pytest

from harness.guard import command_for, echo, guarded


@pytest.fixture
def start_guarded(processes, tmp_path):
    """Starts a function in a guarded process. Its `line()` gives the next output, and `log()` its standard error."""

    def start(function, *arguments, **variables):
        log = tmp_path / f"{len(processes)}.log"
        with open(log, "w") as errors:
            options = {"stdout": subprocess.PIPE, "stderr": errors, "text": True}
            process = processes.start(command_for(function, *arguments), guarded(**variables), **options)
        process.line, process.log = lambda: process.stdout.readline().strip(), log.read_text
        return process

    return start


@pytest.fixture
def start_echo(start_guarded):
    """Starts harness.guard.echo, which listens on its `port`."""

    def start(library="libnccl.so.2", **variables):
        server = start_guarded(echo, library, **variables)
        server.port = int(server.line())
        return server

    return start
