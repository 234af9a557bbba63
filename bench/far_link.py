"""A proxy on loopback that makes a server seem far away."""

import contextlib
import fcntl
import multiprocessing
import os
import socket
import threading
import time

STEP = 1 << 20
# A connection may make up for this much of the proxy's own lateness, within one message.
CATCH_UP_SECONDS = 0.005


class FarLink:
    """Holds each answer back for `delay` seconds, and each connection to `rate` bytes a second."""

    def __init__(self, server_port: int, delay: float, rate: float) -> None:
        self._server_port, self._delay, self._rate = server_port, delay, rate
        with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
            self.port: int = listener.getsockname()[1]
            # In one process, hundreds of threads would wait for Python's lock.
            self._processes = [
                multiprocessing.get_context("fork").Process(target=self._run, args=[listener])
                for _ in os.sched_getaffinity(0)
            ]
            for process in self._processes:
                process.start()

    def stop(self) -> None:
        for process in self._processes:
            process.kill()
            process.join()

    def _run(self, listener: socket.socket) -> None:
        """Ends with the parent, however that ends."""
        threading.Thread(target=self._accept, args=[listener], daemon=True).start()
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()

    def _accept(self, listener: socket.socket) -> None:
        while True:
            threading.Thread(target=self._serve, args=[listener.accept()[0]], daemon=True).start()

    def _serve(self, client: socket.socket) -> None:
        with client, socket.create_connection(("127.0.0.1", self._server_port)) as server:
            last_speaker = [server]
            asking = threading.Thread(target=self._pass, args=[client, server, last_speaker, 0])
            asking.start()
            self._pass(server, client, last_speaker, self._delay)
            asking.join()

    def _pass(
        self,
        source: socket.socket,
        sink: socket.socket,
        last_speaker: list[socket.socket],
        delay: float,
    ) -> None:
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        read_end, write_end = os.pipe()
        fcntl.fcntl(write_end, fcntl.F_SETPIPE_SZ, STEP)
        due = 0.0
        with contextlib.suppress(OSError):
            # By splice, so that the link takes little of the cores.
            while size := os.splice(source.fileno(), write_end, STEP):
                if last_speaker[0] is not source:
                    last_speaker[0] = source
                    due = time.monotonic() + delay
                due = max(due, time.monotonic() - CATCH_UP_SECONDS) + size / self._rate
                if (wait := due - time.monotonic()) > 0:
                    time.sleep(wait)
                while size:
                    size -= os.splice(read_end, sink.fileno(), size)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_WR)
        os.close(read_end)
        os.close(write_end)
