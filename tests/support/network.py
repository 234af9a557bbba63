"""Servers and links, for the benchmarks and the end-to-end tests."""

import contextlib
import re
import signal
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from harness import unique_name, wait_until


class Server:
    """A running `ckpt serve`. `command` is all of it but --dir and --listen."""

    def __init__(
        self,
        command: Sequence[object],
        directory: Path,
        log: Path,
        host: str = "127.0.0.1",
        **popen: Any,
    ) -> None:
        self.directory = directory
        self.log = log
        self.host = host
        self.port = 0
        self._command = [*map(str, command), "--dir", str(directory)]
        self._popen = popen
        self.start()

    def start(self) -> None:
        """On the same port as before, if there was one."""
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [*self._command, "--listen", f"{self.host}:{self.port}"],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                **self._popen,
            )
        wait_until(lambda: self._address() or self.process.poll() is not None, "the server")
        address = self._address()
        if not address:
            raise RuntimeError(self.log.read_text())
        self.port = int(address[1])

    def _address(self) -> re.Match[str] | None:
        return re.search(r"serving .* at tcp://.*:(\d+)\n", self.log.read_text())

    def url(self, name: str = "") -> str:
        return f"tcp://{self.host}:{self.port}/{name}"

    def stop(self, how: int = signal.SIGTERM) -> int:
        self.process.send_signal(how)
        return self.process.wait(30)


class Node:
    """A network namespace with one end of a link."""

    def __init__(self, name: str, number: int) -> None:
        self.name = name
        self.address = f"192.0.2.{number}"
        self.prefix = ["nsenter", f"--net=/run/netns/{name}"]

    def run(self, command: str) -> None:
        subprocess.run([*self.prefix, *command.split()], check=True)

    def bytes_received(self) -> int:
        table = subprocess.check_output([*self.prefix, "cat", "/proc/net/dev"], text=True)
        return int(table.partition("link0:")[2].split()[0])


@contextlib.contextmanager
def two_nodes(rate: str) -> Iterator[tuple[Node, Node]]:
    """Joined by a veth pair named "link0", shaped to `rate` in both directions."""
    nodes = [Node(unique_name(), number) for number in (1, 2)]
    with contextlib.ExitStack() as stack:
        for node in nodes:
            subprocess.run(["ip", "netns", "add", node.name], check=True)
            stack.callback(subprocess.run, ["ip", "netns", "delete", node.name], check=True)
        nodes[0].run(f"ip link add link0 type veth peer name link0 netns {nodes[1].name}")
        for node in nodes:
            node.run(f"ip address add {node.address}/24 dev link0")
            node.run("ip link set lo up")
            node.run("ip link set link0 up")
            node.run(f"tc qdisc add dev link0 root tbf rate {rate} burst 1mb latency 20ms")
        yield nodes[0], nodes[1]


class Switch(contextlib.ExitStack):
    """A bridge in a network of its own. Its nodes call their ends "link0", and go with it."""

    def __init__(self) -> None:
        super().__init__()
        self._hub = self._add_network(0)
        self._hub.run("ip link add bridge0 up type bridge")
        self._count = 0

    def _add_network(self, number: int) -> Node:
        node = Node(unique_name(), number)
        subprocess.run(["ip", "netns", "add", node.name], check=True)
        self.callback(subprocess.run, ["ip", "netns", "delete", node.name], check=True)
        return node

    def add_node(self, ipv6: bool = False) -> Node:
        """At an address that none has had."""
        self._count += 1
        node = self._add_network(self._count)
        address = f"{node.address}/24"
        if ipv6:
            node.address = f"2001:db8::{self._count}"
            address = f"{node.address}/64 nodad"
        peer = f"peer name link0 netns {node.name}"
        self._hub.run(f"ip link add {node.name[-12:]} up master bridge0 type veth {peer}")
        steps = f"address add {address} dev link0\nlink set lo up\nlink set link0 up\n"
        subprocess.run([*node.prefix, "ip", "-batch", "-"], input=steps, text=True, check=True)
        return node

    def cut(self, node: Node) -> None:
        """Its packets vanish, and it is not told."""
        self._hub.run(f"ip link set {node.name[-12:]} nomaster")

    def mend(self, node: Node) -> None:
        self._hub.run(f"ip link set {node.name[-12:]} master bridge0")
