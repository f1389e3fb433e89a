"""What the agent reads from /proc, which changes while it is read."""

import subprocess
import sys

import pytest

from gpulaunch.agent.exec import processes

# As Open MPI's daemon does when a rank has ended, it closes descriptors below its connection's.
BUSY = """
import os, socket, sys
spare = [os.open(os.devnull, os.O_RDONLY) for _ in range(8)]
server = socket.create_server(("127.0.0.1", 0))
client = socket.create_connection(server.getsockname()) if sys.argv[1] == "True" else None
print(flush=True)
while True:
    for number in spare:
        os.close(number)
    spare = [os.open(os.devnull, os.O_RDONLY) for _ in spare]
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.parametrize("is_connected", [True, False])
def test_closing_other_descriptors_does_not_hide_a_connection(is_connected):
    command = [sys.executable, "-c", BUSY, str(is_connected)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline() == b"\n"
            answers = {processes.have_connection([process.pid]) for _ in range(50)}
        finally:
            process.kill()
    assert answers == {is_connected}
