"""Runs the CRIU command it is given, answers the probe, and kills CRIU once the job has forked.

See core/probe/fork_protocol.h.
"""

import os
import signal
import socket
import sys

FORK_SOCKET = 4


def main() -> None:
    criu = os.getpid()
    ours, theirs = socket.socketpair()
    if os.fork() != 0:
        os.dup2(theirs.fileno(), FORK_SOCKET)
        os.execv(sys.argv[1], sys.argv[1:])
    theirs.close()
    if ours.recv(4):
        ours.send(b"\1")
        if ours.recv(1) == b"\1":
            os.kill(criu, signal.SIGKILL)


if __name__ == "__main__":
    main()
