"""Jobs that hold many kinds of kernel state at once: `holding_jobs.py KIND... `, in its directory.

Each function sets its state up, and returns a function that reports on it. The job passes if every
report is true, and else names those that are not. Some use the state up, so a test asks only once.
"""

import ctypes
import errno
import fcntl
import mmap
import os
import re
import select
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
from pathlib import Path

from jobs import say
from state_jobs import in_thread, is_readable, kept, libc

ADDRESS, ADDRESS6 = "192.0.2.7", "2001:db8::7"
WAIT_SECONDS = 1000


def unix(kind=socket.SOCK_STREAM, name=None):
    kept.append(socket.socket(socket.AF_UNIX, kind))
    if name is not None:
        kept[-1].bind(name)
    return kept[-1]


def timespec(seconds):
    return (ctypes.c_long * 2)(int(seconds), int(seconds % 1 * 1e9))


def ways_to_wait(seconds):
    """Each makes one call of libc, and gives up if that is interrupted."""
    milliseconds, word, buffer = int(seconds * 1000), ctypes.c_int(), bytes(128)
    semaphore = ctypes.create_string_buffer(32)
    kept.append(epoll := select.epoll())
    return {
        "sleep": lambda: libc.sleep(int(seconds)),
        "usleep": lambda: libc.usleep(milliseconds * 1000),
        "nanosleep": lambda: libc.nanosleep(timespec(seconds), timespec(0)),
        "poll": lambda: libc.poll(None, 0, milliseconds),
        "epoll_wait": lambda: libc.epoll_wait(epoll.fileno(), buffer, 1, milliseconds),
        "futex": lambda: libc.syscall(202, ctypes.byref(word), 0, 0, timespec(seconds)),
        "sigtimedwait": lambda: libc.sigtimedwait(buffer, None, timespec(seconds)),
        "sem_timedwait": lambda: libc.sem_timedwait(semaphore, timespec(time.time() + seconds)),
    }


def waits():
    """Prints "PID waits TID NAME" for each."""
    ways, ended = ways_to_wait(WAIT_SECONDS), []
    kept.extend(pair := socket.socketpair())
    pair[0].setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, bytes(timespec(WAIT_SECONDS)))
    ways["recv"] = lambda: libc.recv(pair[0].fileno(), bytes(8), 8, 0)
    ways["endless"] = lambda: libc.epoll_wait(libc.epoll_create1(0), bytes(64), 1, -1)
    for name, wait in ways.items():
        thread = threading.Thread(target=lambda n=name, w=wait: (w(), ended.append(n)), daemon=True)
        thread.start()
        say("waits", thread.native_id, name)
    return lambda: {f"wait of {name}": name not in ended for name in ways}


def main_thread_waits():
    signal.signal(signal.SIGUSR2, lambda *_: None)
    say("ready")
    libc.poll(None, 0, WAIT_SECONDS * 1000)
    say("woken", errno.errorcode[ctypes.get_errno()])
    return dict


def socket_options():
    listener = socket.create_server(("127.0.0.1", 0))
    client = socket.create_connection(listener.getsockname())
    kept.append(listener.accept()[0])
    udp, udp6 = (socket.socket(f, socket.SOCK_DGRAM) for f in (socket.AF_INET, socket.AF_INET6))
    netlink = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW)
    options = [
        (listener, socket.SOL_TCP, socket.TCP_DEFER_ACCEPT, 7),
        (listener, socket.SOL_TCP, socket.TCP_MAXSEG, 1200),
        (listener, socket.SOL_TCP, socket.TCP_FASTOPEN, 5),
        (client, socket.SOL_TCP, socket.TCP_USER_TIMEOUT, 700_000),
        (client, socket.SOL_TCP, socket.TCP_NOTSENT_LOWAT, 16384),
        (client, socket.SOL_TCP, socket.TCP_CONGESTION, b"reno"),
        (client, socket.SOL_TCP, socket.TCP_WINDOW_CLAMP, 20_000),
        (client, socket.SOL_SOCKET, 47, 1 << 20),  # SO_MAX_PACING_RATE
        (udp, socket.SOL_SOCKET, 35, 1),  # SO_TIMESTAMPNS
        (udp, socket.SOL_IP, socket.IP_MULTICAST_TTL, 9),
        (udp, socket.SOL_IP, socket.IP_MULTICAST_LOOP, 0),
        (udp, socket.SOL_IP, socket.IP_MULTICAST_IF, socket.inet_aton("127.0.0.1")),
        (udp, socket.SOL_UDP, 103, 1000),  # UDP_SEGMENT
        (udp6, socket.IPPROTO_IPV6, socket.IPV6_TCLASS, 32),
        (udp6, socket.IPPROTO_IPV6, socket.IPV6_MULTICAST_IF, 1),
        (netlink, 270, 11, 1),  # NETLINK_EXT_ACK
        (unix(), socket.SOL_SOCKET, 42, 3),  # SO_PEEK_OFF
    ]
    for one, *setting in options:
        one.setsockopt(*setting)

    def read():
        return [one.getsockopt(level, name, 16) for one, level, name, _ in options]

    known = read()
    return lambda: {
        f"option {option[1:3]}": now == then
        for option, now, then in zip(options, read(), known, strict=True)
    }


def sign(one, peer, key, prefix_bits=32):
    """Gives a TCP socket an MD5 key."""
    address = socket.inet_pton(one.family, peer)
    place = struct.pack("H2x" if one.family == socket.AF_INET else "H6x", one.family) + address
    value = struct.pack("128sBBHi80s", place, 1, prefix_bits, len(key), 0, key)
    one.setsockopt(socket.SOL_TCP, 32, value)  # TCP_MD5SIG_EXT
    return one


def tcp_keys():
    """Prints "PID signed PORT"."""
    listener = socket.create_server(("::", 0), family=socket.AF_INET6, dualstack_ipv6=True)
    sign(listener, "::ffff:127.0.0.0", b"four", 8)
    sign(listener, "::1", b"six", 128)
    listener.settimeout(30)
    say("signed", port := listener.getsockname()[1])

    def connect(family, peer, *key):
        (client := sign(socket.socket(family), peer, *key)).settimeout(30)
        client.connect((peer, port))
        server, origin = listener.accept()
        server.settimeout(30)
        return client, server, origin[1] == client.getsockname()[1]

    def carries(client, server, is_first):
        return is_first and client.send(b"new") and server.recv(9) == b"new"

    peers = (socket.AF_INET, "127.0.0.1", b"four"), (socket.AF_INET6, "::1", b"six", 128)
    old = connect(*peers[0])
    queued = old[0].send(bytes(1 << 20))

    def report():
        keys = subprocess.check_output(["ss", "-tinH", f"( sport {port} or dport {port} )"])
        with old[1].makefile("rb") as stream:
            has_queue = stream.read(queued) == bytes(queued)
        return {
            "keys of a connection": keys.count(b"md5keys:127.0.0.1/32") == 2
            and has_queue
            and carries(*old),
            "keys of a listener": all(carries(*connect(*peer)) for peer in peers),
        }

    return report


def empty_message():
    """Waits behind another, until the job's first report."""
    kept.extend(pair := socket.socketpair(type=socket.SOCK_DGRAM))
    kept.extend(ended := socket.socketpair(type=socket.SOCK_SEQPACKET))
    ended[0].send(b"last")
    ended[0].close()
    waiting = [b"first", b""]
    for message in waiting:
        pair[0].send(message)

    def report():
        found = [pair[1].recv(9, socket.MSG_DONTWAIT) == message for message in waiting]
        waiting.clear()
        return {"messages": all(found)}

    return report


def multicast():
    def member(option, *addresses):
        kept.append(one := socket.socket(type=socket.SOCK_DGRAM))
        one.setsockopt(socket.SOL_IP, 49, 0)  # IP_MULTICAST_ALL
        one.setsockopt(socket.SOL_IP, option, b"".join(map(socket.inet_aton, addresses)))
        one.bind(("", 0))
        return one

    add_source = 39
    any_source = member(socket.IP_ADD_MEMBERSHIP, "239.1.2.3", "127.0.0.1")
    one_source = member(add_source, "239.1.2.3", "127.0.0.1", "127.0.0.2")
    six = socket.socket(socket.AF_INET6, socket.SOCK_DGRAM)
    group = socket.inet_pton(socket.AF_INET6, "ff15::7") + struct.pack("i", 1)
    six.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_JOIN_GROUP, group)

    def first_heard_by(one):
        for source in "127.0.0.1", "127.0.0.2":
            with socket.socket(type=socket.SOCK_DGRAM) as sender:
                sender.bind((source, 0))
                sender.sendto(b"x", ("239.1.2.3", one.getsockname()[1]))
        return is_readable(one) and one.recvfrom(9)[1][0]

    return lambda: {
        "group": first_heard_by(any_source) == "127.0.0.1",
        "source": first_heard_by(one_source) == "127.0.0.2",
        "group of IPv6": libc.setsockopt(six.fileno(), 41, socket.IPV6_LEAVE_GROUP, group, 20) == 0,
    }


def socket_files():
    for name in "renamed", "moved", "linked":
        unix(name=os.path.abspath(name + ".new")).listen()
    os.rename("renamed.new", "renamed")
    os.link("moved.new", "moved")
    os.unlink("moved.new")
    os.link("linked.new", "linked")
    (relative := unix(name="relative.new")).listen()
    os.rename("relative.new", "relative")
    unix().connect("relative")
    kept.append(relative.accept()[0])
    paths = "renamed", "moved", "linked", "linked.new", "relative"
    return lambda: {path: unix().connect_ex(path) == 0 for path in paths}


def datagram_senders():
    server = unix(socket.SOCK_DGRAM, "server")
    abstract = f"\0sender-{os.getpid()}"
    names = ["client", None, abstract, os.path.abspath("gone"), "client"]
    senders = {name: unix(socket.SOCK_DGRAM, name) for name in set(names)}
    passed = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", os.eventfd(7)))]
    for number, name in enumerate(names):
        senders[name].sendmsg([bytes([number]) * 70_000], passed * (number == 0), 0, "server")
    senders[names[3]].close()

    def report():
        _, (fd,), _, sender = socket.recv_fds(server, 1 << 17, 1)
        rest = [server.recvfrom(1 << 17, socket.MSG_DONTWAIT) for _ in names[1:]]
        found = [sender] + [os.fsdecode(name) if name else None for _, name in rest]
        return {
            f"senders {found}": found == names,
            "datagrams": [data for data, _ in rest] == [bytes([n]) * 70_000 for n in range(1, 5)],
            "passed descriptor": os.eventfd_read(fd) == 7,
        }

    return report


def own_address():
    listener = socket.create_server(("::", 0), family=socket.AF_INET6, dualstack_ipv6=True)
    pairs = {
        host: (socket.create_connection((host, listener.getsockname()[1])), listener.accept()[0])
        for host in (ADDRESS, ADDRESS6)
    }
    for client, _ in pairs.values():
        client.sendall(b"unread")
    return lambda: {
        host: server.recv(9) == b"unread" and server.send(b"new") and client.recv(9) == b"new"
        for host, (client, server) in pairs.items()
    }


def spent_watch():
    epoll, (source, sink), edge = select.epoll(), os.pipe(), os.eventfd(0)
    epoll.register(source, select.EPOLLIN | select.EPOLLONESHOT)
    epoll.register(edge, select.EPOLLIN | select.EPOLLET)
    os.close(sink)
    assert epoll.poll()
    os.eventfd_write(edge, 1)

    def report():
        first = [fd for fd, _ in epoll.poll(0)]
        epoll.modify(source, select.EPOLLIN | select.EPOLLONESHOT)
        return {"spent watch": first == [edge], "watch armed again": bool(epoll.poll(0))}

    return report


def area_flags():
    size, on_fault, seal = ctypes.c_size_t(1 << 20), 1, 462
    kept.extend(areas := [mmap.mmap(-1, size.value, mmap.MAP_PRIVATE) for _ in range(2)])
    lazy, sealed = (ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(a))) for a in areas)
    areas[0].madvise(mmap.MADV_NOHUGEPAGE)
    assert libc.mlock2(lazy, size, on_fault) == 0
    areas[0][0] = 1
    has_seals = libc.syscall(seal, sealed, size, ctypes.c_long(0)) == 0

    def report():
        pages = ctypes.create_string_buffer(size.value // mmap.PAGESIZE)
        libc.mincore(lazy, size, pages)
        return {
            "untouched pages": sum(page & 1 for page in pages.raw) == 1,
            "lock": libc.madvise(lazy, size, mmap.MADV_DONTNEED) != 0,
            "seal": (libc.mprotect(sealed, size, mmap.PROT_READ) != 0) == has_seals,
        }

    return report


def outsider():
    status = os.open(f"/proc/{Path('outsider').read_text()}/status", os.O_RDONLY)
    return lambda: {
        "outsider": libc.pread(status, bytes(8), 8, 0) < 0 and ctypes.get_errno() == errno.ESRCH
    }


def watched_directory():
    os.mkdir("inbox")
    events = libc.inotify_init()
    libc.inotify_add_watch(events, b"inbox", 0x100)
    return lambda: {"watch": not Path("inbox/new").touch() and is_readable(events)}


def watched_input():
    """Reports all that is left of its input, as an event loop reads it."""
    epoll = select.epoll()
    epoll.register(0, select.EPOLLIN)
    os.read(0, 4)

    def report():
        text = b""
        while (is_told := bool(epoll.poll(20))) and (part := os.read(0, 99)):
            text += part
        say("input", text.decode())
        return {"end of input": is_told}

    return report


def go_server():
    """Does as Go's runtime does, and prints its memory limit where that would read a CPU quota."""
    try:
        kept.append(socket.socket(proto=socket.IPPROTO_MPTCP))
    except OSError:
        kept.append(socket.socket())
    kept[-1].bind(("127.0.0.1", 0))
    kept[-1].listen()
    limit = os.open(Path("limit").read_text(), os.O_RDONLY)
    return lambda: say("limit", int(os.pread(limit, 64, 0))) or {}


def activated():
    """Serves one client of each listener that it was given."""
    listeners = [socket.socket(fileno=int(fd)) for fd in Path("listeners").read_text().split()]
    kept.extend(one.accept()[0] for one in listeners)
    return lambda: {str(one): not one.accept()[0].sendall(b"served") for one in listeners}


def stray_session():
    """A subreaper below the top has an orphan from a session whose leader has ended."""
    source, sink = os.pipe()
    if os.fork() == 0:
        libc.prctl(36, 1)  # PR_SET_CHILD_SUBREAPER
        os.spawnlp(os.P_WAIT, "setsid", "setsid", "sh", "-c", "sleep 600 &")
        os.write(sink, b"x")
        time.sleep(600)
    os.read(source, 1)
    return dict


def undumpables():
    new_uts, new_pid, files = 0x4000000, 0x20000000, 0x400
    if os.fork() == 0:
        threading.Thread(target=time.sleep, args=(600,)).start()
        libc.syscall(60, 0)
    for flag in new_uts, files, new_pid:
        source, sink = os.pipe()
        if os.fork() == 0:
            in_thread(lambda flag=flag: libc.unshare(flag))
            os.write(sink, b"x")
            time.sleep(600)
        os.read(source, 1)
    children = Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()
    while not re.search(r"State:\s+Z", Path(f"/proc/{children[0]}/status").read_text()):
        time.sleep(0.01)
    libc.syscall(206, 8, ctypes.byref(ctypes.c_ulong()))  # io_setup
    unix(name="short").listen()
    os.rename("short", "long" * 30)
    unix(name=os.path.abspath("linked")).listen()
    os.makedirs("far/away")
    os.link("linked", "far/away/link")
    kept.append(corked := socket.socket(type=socket.SOCK_DGRAM))
    corked.setsockopt(socket.SOL_UDP, 1, 1)
    kept.append(sign(socket.socket(), "127.0.0.1", b"unlisted"))
    kept.append(numbered := socket.socket(type=socket.SOCK_DGRAM))
    numbered.bind(("127.0.0.1", 0))
    numbered.setsockopt(socket.SOL_IP, socket.IP_MULTICAST_IF, struct.pack("8xi", 1))
    kept.extend(messages := socket.socketpair(type=socket.SOCK_DGRAM))
    messages[0].send(b"")
    unix(name="waited at").listen()
    with unix() as client:
        client.connect("waited at")
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTRAP])
    signal.raise_signal(signal.SIGTRAP)
    os.seteuid(1234)
    kept.extend(pair := socket.socketpair())
    os.seteuid(0)
    pair[0].setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
    pair[1].send(b"x")
    signal.signal(signal.SIGIO, signal.SIG_IGN)
    fcntl.fcntl(os.open("leased", os.O_RDONLY | os.O_CREAT), fcntl.F_SETLEASE, fcntl.F_RDLCK)
    libc.open(b"leased", os.O_WRONLY | os.O_NONBLOCK)
    return dict


def high_descriptor():
    os.dup2(os.eventfd(7), 1500)
    return lambda: {"high descriptor": os.eventfd_read(1500) == 7}


def psutil_parent():
    """ckpt knows psutil by its library's name."""
    library = Path("_psutil_linux.abi3.so")
    library.write_bytes(bytes(mmap.PAGESIZE))
    with library.open() as file:
        kept.append(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))
    if os.fork() == 0:
        time.sleep(600)
    return dict


if __name__ == "__main__":
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    reports = [globals()[kind]() for kind in sys.argv[1:]]
    say("ready")
    while signal.sigwait([signal.SIGUSR1]):
        faults = [name for report in reports for name, holds in report().items() if not holds]
        say("check", *(["FAILED", *faults] if faults else ["passed"]))
