"""A proxy on loopback that reads the plain-text protocol, and can meddle with each message."""

import contextlib
import json
import socket
import struct
import threading


class Wire:
    """`meddle(verb, is_reply, frame)` may change the frame, or call cut()."""

    def __init__(self, port, meddle):
        self.is_up = True
        self._port = port
        self._meddle = meddle
        self._sockets = []
        self._lock = threading.Lock()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"tcp://127.0.0.1:{self._listener.getsockname()[1]}"
        self._acceptor = threading.Thread(target=self._accept)
        self._acceptor.start()

    def cut(self):
        for end in self._sockets:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._acceptor.join()
        self._listener.close()
        self.cut()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                threading.Thread(target=self._relay, args=[client], daemon=True).start()

    def _relay(self, client):
        with contextlib.suppress(OSError), client:
            if not self.is_up:
                return
            with socket.create_connection(("127.0.0.1", self._port)) as server:
                self._sockets += [client, server]
                server.sendall(receive(client, 8))
                client.sendall(receive(server, 8))
                while True:
                    frame = receive_frame(client)
                    verb = json.loads(frame[32 : 32 + sizes_of(frame)[0]])["verb"]
                    self._pass(verb, False, frame, server)
                    while len(frame := receive_frame(server)) == 32:
                        client.sendall(frame)
                    self._pass(verb, True, frame, client)

    def _pass(self, verb, is_reply, frame, to):
        with self._lock:
            self._meddle(verb, is_reply, frame)
        to.sendall(frame)


def receive(end, size):
    data = end.recv(size, socket.MSG_WAITALL) if size else b""
    if len(data) < size:
        raise ConnectionError
    return data


def sizes_of(header):
    return struct.unpack_from("<IQ", header, 4)


def receive_frame(end):
    header = receive(end, 32)
    return bytearray(header + receive(end, sum(sizes_of(header))))
