"""Jobs that each hold one kind of kernel state: `state_jobs.py KIND [ARGUMENT...]`.

Each function sets that state up, and returns its check. Some checks use the state up, so a test
asks only once.
"""

import ctypes
import fcntl
import mmap
import os
import re
import resource
import select
import signal
import socket
import struct
import subprocess
import sys
import termios
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from jobs import answer, say, use_gpu

libc = ctypes.CDLL(None, use_errno=True)
kept = []


def is_readable(fd):
    return bool(select.select([fd], [], [], 5)[0])


def in_thread(prepare):
    """Returns the ID of an idle thread that has run `prepare`."""
    done = threading.Event()
    thread = threading.Thread(target=lambda: (prepare(), done.set(), time.sleep(600)), daemon=True)
    thread.start()
    done.wait()
    return thread.native_id


def plain_server(port_file):
    """Accepts one connection without SO_REUSEADDR, and leaves it unread."""
    listener = socket.socket()
    listener.bind(("127.0.0.1", 0))
    listener.listen()
    with open(port_file, "w") as file:
        print(listener.getsockname()[1], file=file)
    kept.append(listener)

    def accept():
        kept.append(listener.accept()[0])
        kept[-1].sendall(b"accepted")

    threading.Thread(target=accept).start()
    return lambda: (
        kept[-1].makefile("rb").read() == b"last words"
        and kept[-1].getsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR) == 0
    )


def child_stopped_from_terminal():
    # In a group of its own, since an orphaned one ignores SIGTSTP.
    child = subprocess.Popen(["sleep", "600"], process_group=0)
    child.send_signal(signal.SIGTSTP)

    def is_stopped_so():
        return os.waitid(os.P_PID, child.pid, os.WSTOPPED | os.WNOWAIT).si_status == signal.SIGTSTP

    assert is_stopped_so()
    return is_stopped_so


def full_connection():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        ends = [socket.create_connection(listener.getsockname()), listener.accept()[0]]
    data = os.urandom(16 << 20)
    sent = [end.send(data, socket.MSG_DONTWAIT) for end in ends]
    assert min(sent) > 1 << 19
    return lambda: all(
        end.recv(size, socket.MSG_WAITALL) == data[:size]
        for end, size in zip(reversed(ends), sent, strict=True)
    )


def logger(path):
    client = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    client.connect(path)
    return lambda: client.send(b"restored") == 8


def pty():
    master, slave = os.openpty()
    name = os.ttyname(slave)
    os.write(master, b"typed\n")
    return lambda: is_readable(slave) and (os.read(slave, 9), os.ttyname(slave)) == (
        b"typed\n",
        name,
    )


def controlling_pty():
    master, slave = os.openpty()
    fcntl.ioctl(slave, termios.TIOCSCTTY, 0)
    terminal = os.open("/dev/tty", os.O_RDWR)
    return lambda: os.write(master, b"x\n") and os.read(terminal, 9) == b"x\n"


def pipe_in_flight():
    sender, receiver = socket.socketpair()
    read_end, write_end = os.pipe()
    socket.send_fds(sender, [b"x"], [read_end])
    os.close(read_end)
    kept.append(sender)
    return (
        lambda: os.write(write_end, b"y")
        and os.read(socket.recv_fds(receiver, 1, 1)[1][0], 1) == b"y"
    )


def finished_connection():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        ends = [socket.create_connection(listener.getsockname()), listener.accept()[0]]
    for end in ends:
        end.shutdown(socket.SHUT_WR)
    return lambda: [end.recv(1) for end in ends] == [b"", b""]


def hung_up_terminal():
    master, slave = os.openpty()
    os.close(master)
    return lambda: os.read(slave, 1) == b""


def thread_file():
    thread = in_thread(lambda: None)
    fd = os.open(f"/proc/self/task/{thread}/stat", os.O_RDONLY)
    return lambda: os.pread(fd, 99, 0).startswith(b"%d " % thread)


def thread_settings():
    cpu = max(os.sched_getaffinity(0))
    set_timer_slack = 29
    thread = in_thread(lambda: (os.sched_setaffinity(0, [cpu]), libc.prctl(set_timer_slack, 777)))
    everywhere = os.sched_getaffinity(0)

    def check():
        with open(f"/proc/{thread}/timerslack_ns") as slack:
            found = os.sched_getaffinity(thread), os.sched_getaffinity(0), int(slack.read())
        return found == ({cpu}, everywhere, 777)

    return check


def memory_policy():
    """(mode, nodes) of the calling thread."""
    mode, nodes = ctypes.c_int(), ctypes.c_ulong()
    assert libc.syscall(239, ctypes.byref(mode), ctypes.byref(nodes), 65, 0, 0) == 0
    return mode.value, nodes.value


def ask_kernel(*settings):
    """What prctl says of each, after trying to change it. Older kernels lack some."""
    for _, change in settings:
        libc.prctl(*change, *[0] * (5 - len(change)))
    return lambda: [libc.prctl(*ask, *[0] * (5 - len(ask))) for ask, _ in settings]


def thread_states():
    bind, interleave, static = 2, 3, 1 << 15
    no_store_bypass, no_indirect_branch = ((52, 0), (53, 0, 4)), ((52, 1), (53, 1, 4))
    no_writable_code, merge_pages = ((66,), (65, 1)), ((68,), (67, 1))
    early_kill, late_kill = ((34,), (33, 1, 1)), ((34,), (33, 1, 0))

    def set_up(mode, *settings):
        if mode:
            assert libc.syscall(238, mode, ctypes.byref(ctypes.c_ulong(1)), 65) == 0
        answers = ask_kernel(*settings)
        before = memory_policy(), answers()
        return lambda: (memory_policy(), answers()) == before

    threads = [ThreadPoolExecutor(1), ThreadPoolExecutor(1)]
    checks = [
        threads[0].submit(set_up, interleave, no_store_bypass, late_kill).result(),
        threads[1].submit(set_up, 0).result(),
    ]
    own = set_up(bind | static, no_indirect_branch, no_writable_code, merge_pages, early_kill)
    return lambda: own() and all(t.submit(c).result() for t, c in zip(threads, checks, strict=True))


def child_without_cycle_counter():
    """A child, since reading the clock would now be fatal."""
    ours, theirs = socket.socketpair()
    if os.fork() == 0:
        rule = ctypes.c_int()
        libc.prctl(26, 2, 0, 0, 0)
        while os.read(theirs.fileno(), 1) and libc.prctl(25, ctypes.byref(rule), 0, 0, 0) == 0:
            os.write(theirs.fileno(), bytes([rule.value]))
        os._exit(1)
    theirs.close()

    def check():
        ours.send(b"?")
        return ours.recv(1) == b"\2"

    assert check()
    return check


def no_new_privileges():
    """As in a restricted pod. Nothing may stay behind of the search for Landlock."""
    assert libc.prctl(38, 1, 0, 0, 0) == 0
    threads = os.listdir("/proc/self/task")

    def links():
        return [os.path.realpath(entry.path) for entry in os.scandir("/proc/self/fd")]

    return lambda: os.listdir("/proc/self/task") == threads and "landlock" not in str(links())


def landlocked(which):
    def confine():
        make_block_devices = ctypes.c_uint64(1 << 11)
        rules = libc.syscall(444, ctypes.byref(make_block_devices), 8, 0)
        assert libc.prctl(38, 1, 0, 0, 0) == 0
        assert libc.syscall(446, rules, 0) == 0
        os.close(rules)

    kept.append(ThreadPoolExecutor(1))
    confine() if which == "process" else kept[-1].submit(confine).result()
    return lambda: True


def own_system_calls():
    """It has the means to handle them itself, though it exempts all its code."""
    blocks = ctypes.c_char(1)
    everywhere = ctypes.c_ulong(1), ctypes.c_ulong(1 << 62)
    assert libc.prctl(59, 1, *everywhere, ctypes.byref(blocks)) == 0
    return lambda: blocks.value == b"\1"


def details_of(page):
    """Its lines in smaps that tell of keys and locks."""
    start = f"{ctypes.addressof(ctypes.c_char.from_buffer(page)):x}-"
    with open("/proc/self/smaps") as file:
        entry = file.read().partition("\n" + start)[2]
    key = re.search(r"ProtectionKey: +(\d+)", entry)
    flags = re.search(r"VmFlags:(.*)", entry)[1].split()
    return int(key[1]) if key else -1, {"lo", "lf"} & set(flags)


def protection_keys():
    """Where the CPU has none, every call fails alike before and after."""
    no_writes = 2
    first, second = libc.pkey_alloc(0, 0), libc.pkey_alloc(0, no_writes)
    libc.pkey_free(first)
    page = mmap.mmap(-1, 4096)
    libc.pkey_mprotect(ctypes.byref(ctypes.c_char.from_buffer(page)), 4096, 3, second)
    before = details_of(page), libc.pkey_get(second), first
    return lambda: (details_of(page), libc.pkey_get(second), libc.pkey_alloc(0, 0)) == before


def future_locks(flags):
    assert libc.mlockall(int(flags)) == 0
    before = details_of(mmap.mmap(-1, 4096))
    return lambda: "lo" in before[1] and details_of(mmap.mmap(-1, 4096)) == before


def connecting(port):
    client = socket.socket()
    client.setblocking(False)
    client.connect_ex(("127.0.0.1", int(port)))
    return lambda: client.fileno() >= 0


def own_key(keyring):
    assert libc.syscall(248, b"user", b"token", b"secret", 6, ctypes.c_long(int(keyring))) > 0
    return lambda: True


def watched_reads(path):
    """Holds a file that no save has read yet, and wants to hear whenever it is opened."""
    with open(path, "w") as file:
        file.write("weights")
    kept.append(os.open(path, os.O_RDONLY))
    fd = libc.inotify_init()
    libc.inotify_add_watch(fd, os.path.dirname(path).encode(), 0x20)
    return lambda: os.open(path, os.O_RDONLY) and is_readable(fd)


def child_without_descriptors():
    pid = os.fork()
    if pid == 0:
        os.closerange(0, 1024)
        time.sleep(600)
    while os.listdir(f"/proc/{pid}/fd"):
        time.sleep(0.01)
    return lambda: os.listdir(f"/proc/{pid}/fd") == []


def periodic_timer():
    fd = libc.timerfd_create(time.CLOCK_MONOTONIC, 0)
    libc.timerfd_settime(fd, 0, struct.pack("4q", 0, 10**7, 0, 1), None)
    assert is_readable(fd)
    return lambda: all(is_readable(fd) and os.read(fd, 8) for _ in range(3))


def counting_eventfd():
    fd = os.eventfd(3, os.EFD_SEMAPHORE | os.EFD_NONBLOCK)
    poller = select.epoll()
    poller.register(fd, select.EPOLLIN)
    return lambda: bool(poller.poll(1)) and [os.eventfd_read(fd) for _ in range(3)] == [1, 1, 1]


def lease(path):
    fd = os.open(path, os.O_RDWR | os.O_CREAT)
    os.write(fd, b"leased")
    fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_WRLCK)
    return lambda: fcntl.fcntl(fd, fcntl.F_GETLEASE) == fcntl.F_WRLCK


def stopped_child():
    child = subprocess.Popen(["sleep", "600"])
    child.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, child.pid, os.WSTOPPED)

    def check():
        with open(f"/proc/{child.pid}/stat") as stat:
            return stat.read().split()[2] == "T"

    return check


def foreign_null():
    """The file was opened in a mount namespace that has ended."""
    ours, theirs = socket.socketpair()
    script = "import socket as s; s.send_fds(s.socket(fileno=0), [b'x'], [os.open(os.devnull, 0)])"
    subprocess.run(
        ["unshare", "--mount", sys.executable, "-c", "import os; " + script],
        stdin=theirs,
        check=True,
    )
    fd = socket.recv_fds(ours, 1, 1)[1][0]
    return lambda: os.read(fd, 1) == b""


def short_lived_children():
    def spawn():
        while True:
            subprocess.run(["true"], check=True)
            time.sleep(0.002)

    thread = threading.Thread(target=spawn, daemon=True)
    thread.start()
    return thread.is_alive


def many_descriptors(count):
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    pairs = [socket.socketpair() for _ in range(int(count))]
    return lambda: all(one.send(b"x") and other.recv(1) == b"x" for one, other in pairs)


def message_queue():
    name = b"/ckpt-test-%d" % os.getpid()
    fd = libc.mq_open(name, os.O_CREAT | os.O_RDWR, 0o600, None)
    libc.mq_unlink(name)
    return lambda: libc.mq_send(fd, b"x", 1, 0) == 0


def system_v_memory():
    segment = libc.shmget(0, 4096, 0o600)
    libc.shmat(segment, None, 0)
    libc.shmctl(segment, 0, None)
    return lambda: True


def semaphore_undo(number):
    assert libc.semop(int(number), struct.pack("Hhh", 0, 1, 0x1000), 1) == 0
    return lambda: True


def unread_netlink():
    route = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW)
    route.send(struct.pack("IHHII", 16, 1, 5, 0, 0))  # nothing, to be acknowledged
    return lambda: is_readable(route)


def unknown_descriptor():
    userfaultfd = 323
    fd = libc.syscall(userfaultfd, 0)
    return lambda: bool(os.fstat(fd))


def unread_event(directory):
    fd = libc.inotify_init()
    libc.inotify_add_watch(fd, directory.encode(), 0x100)
    os.mkdir(f"{directory}/new")
    return lambda: bool(os.fstat(fd))


def unread_datagram():
    receiver = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    receiver.bind(("127.0.0.1", 0))
    receiver.sendto(b"x", receiver.getsockname())
    return lambda: receiver.sendto(b"y", receiver.getsockname()) == 1


def stray_helper():
    say("helper", subprocess.check_output("sleep 600 >/dev/null & echo $!", shell=True, text=True))
    return lambda: True


def holding(path, how):
    fd = os.open(path, os.O_RDONLY if how == "read" else os.O_RDWR)
    if how == "mapped":
        kept.append(mmap.mmap(fd, 0))
        kept[0][0] = 1
    return lambda: bool(os.fstat(fd))


def filtered(call):
    """Every thread dies of this system call, the driver's too."""
    on_gpu = use_gpu()
    load, equal, give, kill, allow = 0x20, 0x15, 0x06, 0x80000000, 0x7FFF0000
    steps = [(load, 0, 0, 0), (equal, 0, 1, int(call)), (give, 0, 0, kill), (give, 0, 0, allow)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    seccomp, for_all_threads = 317, 1
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    assert libc.syscall(seccomp, 1, for_all_threads, program) == 0
    return on_gpu


def big_and_filtered(call):
    kept.append(os.urandom(48 << 20))
    return filtered(call)


if __name__ == "__main__":
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    answer(globals()[sys.argv[1]](*sys.argv[2:]))
