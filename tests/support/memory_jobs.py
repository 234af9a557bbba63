"""Jobs that each lay out their memory in one way: `memory_jobs.py KIND [ARGUMENT...]`.

Each function returns the check of whichever process it returns in.
"""

import ctypes
import mmap
import os
import random
import resource
import signal
import ssl
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from jobs import answer, say

MIB = 1 << 20
PAGE = mmap.PAGESIZE
RAM = os.sysconf("SC_PHYS_PAGES") * PAGE
SHARED = 64 * MIB
QUARTER = SHARED // 4
WRITABLE = mmap.PROT_READ | mmap.PROT_WRITE
PRIVATE = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
NO_RESERVE = 0x4000
FIXED = 0x10
WIPE_ON_FORK = 18

libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype = ctypes.c_long
libc.mmap.argtypes = [ctypes.c_long] * 6
libc.mprotect.argtypes = [ctypes.c_long] * 3


def fill(memory, size=None):
    for at in range(0, size or len(memory), MIB):
        memory[at : at + MIB] = os.urandom(MIB)
    return memory


def random_memory(size):
    return fill(mmap.mmap(-1, size, flags=PRIVATE))


def fork(count, after_each=lambda: None):
    """True in the children."""
    for _ in range(count):
        if os.fork() == 0:
            return True
        after_each()
    return False


def protections():
    """Of all addresses, without the bounds between areas that are alike."""
    found = []
    for line in Path("/proc/self/maps").read_text().splitlines():
        bounds, protection = line.split()[:2]
        begin, end = (int(bound, 16) for bound in bounds.split("-"))
        if found and found[-1][1:] == [begin, protection]:
            begin = found.pop()[0]
        found.append([begin, end, protection])
    return found


def protections_within(begin, end):
    return [
        (max(a, begin), min(b, end), how) for a, b, how in protections() if a < end and b > begin
    ]


def address_of(memory):
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


def workers(way):
    """Eight workers share some memory, and their parent has since done something else with it."""
    data = random_memory(SHARED)
    start = address_of(data)
    kept = [data]
    if way == "grandchildren":
        is_worker = fork(2, lambda: kept.append(random_memory(MIB))) and fork(4)
    else:
        is_worker = fork(8, lambda: kept.append(random_memory(MIB)))
    if is_worker:
        # As counting references does: here and there, or in every MiB.
        for at in range(
            os.getpid() % 16 * PAGE, SHARED, (97 if way == "scattered" else 5003) * PAGE
        ):
            data[at] ^= 1
    elif way in ("freed", "grandchildren"):
        kept.remove(data)
        data.close()
    elif way == "shrunk":
        data.resize(SHARED // 4)
    elif way == "replaced":
        data.madvise(mmap.MADV_DONTNEED)
        libc.mprotect(start + QUARTER, QUARTER, mmap.PROT_READ)
        libc.mmap(start + 2 * QUARTER, QUARTER, 0, PRIVATE | NO_RESERVE | FIXED, -1, 0)
        kept[0] = memoryview(data)[: 2 * QUARTER]
    elif way == "overwritten":
        fill(data, SHARED // 2)

    def state():
        digests = [zlib.crc32(memory) for memory in kept]
        return digests, protections_within(start + QUARTER, start + SHARED - QUARTER)

    before = state()

    def check():
        is_same = state() == before
        if is_worker:
            # This fails if it has become several mappings.
            data.resize(SHARED + PAGE)
            data.resize(SHARED)
        return is_same

    return check


def sparse(tebibytes):
    """A page in each TiB of one mapping, and SHARED bytes at its far end."""
    memory = mmap.mmap(-1, int(tebibytes) << 40, flags=PRIVATE | NO_RESERVE)
    marks = range(0, len(memory), 1 << 40)
    for at in marks:
        memory[at] = 7
    data = fill(memoryview(memory)[-SHARED:])
    before = zlib.crc32(data)
    return lambda: zlib.crc32(data) == before and all(memory[at] == 7 for at in marks)


def tangled(seed):
    """A family of twelve, each of whom maps, writes, protects and frees at random between forks."""
    start, pages = 1 << 45, 2048
    choose = random.Random(seed)

    def meddle(times):
        for _ in range(times):
            first = choose.randrange(pages)
            count = min(choose.choice([1, 3, 40, 300, 900]), pages - first)
            at, size = start + first * PAGE, count * PAGE
            deed = choose.choice(["map", "write", "write", "zero", "protect", "drop", "unmap"])
            if deed == "map":
                reserve(size, WRITABLE, PRIVATE | FIXED | choose.choice([0, NO_RESERVE]), at=at)
            if deed in ("map", "write", "zero") and libc.mprotect(at, size, WRITABLE) == 0:
                ctypes.memmove(at, bytes(size) if deed == "zero" else choose.randbytes(size), size)
            elif deed == "protect":
                libc.mprotect(
                    at, size, choose.choice([0, mmap.PROT_READ, WRITABLE | mmap.PROT_EXEC])
                )
            elif deed == "drop":
                libc.madvise(ctypes.c_long(at), ctypes.c_long(size), mmap.MADV_DONTNEED)
            elif deed == "unmap":
                libc.munmap(ctypes.c_long(at), ctypes.c_long(size))

    def state():
        with open("/proc/self/mem", "rb") as memory:
            return [
                (begin, end, how, zlib.crc32(os.pread(memory.fileno(), end - begin, begin)))
                for begin, end, how in protections_within(start, start + pages * PAGE)
            ]

    def raise_children(counts):
        for child in range(counts[0] if counts else 0):
            if os.fork() == 0:
                choose.seed(choose.random() + child)
                meddle(choose.randrange(4))
                return raise_children(counts[1:] if child < 2 else [])
            meddle(choose.randrange(3))
        return meddle(choose.randrange(6))

    reserve(pages * PAGE, WRITABLE, PRIVATE | FIXED, at=start)
    ctypes.memmove(start, choose.randbytes(pages * PAGE), pages * PAGE)
    raise_children([5, 3])
    before = state()
    return lambda: state() == before


def orphans():
    """The workers' parent has ended, and one of another program has taken them over."""
    data = random_memory(SHARED)
    if not fork(8):
        os._exit(0)
    before = zlib.crc32(data)
    return lambda: zlib.crc32(data) == before


def reserve(size, protection, flags=PRIVATE, fd=-1, at=0):
    start = libc.mmap(at, size, protection, flags, fd, 0)
    assert start != -1, os.strerror(ctypes.get_errno())
    return start


def addresses_in_use():
    return int(Path("/proc/self/statm").read_text().split()[0]) * PAGE


def reservations(directory):
    """Each is bigger than the host's RAM, and a child has most of them too."""
    size = max(2 * RAM // (1 << 30), 8) << 30
    starts, marks = [], []

    def mark(address):
        ctypes.memset(address, 7, PAGE)
        marks.append(address)

    for flags in (PRIVATE, PRIVATE | NO_RESERVE):
        starts.append(reserve(size, 0, flags))
        for at in (0, size // 2):
            libc.mprotect(starts[-1] + at, MIB, WRITABLE)
            mark(starts[-1] + at)
        libc.mprotect(starts[-1] + size // 2, MIB, 0)
    starts.append(reserve(size, WRITABLE, PRIVATE | NO_RESERVE))
    mark(starts[-1] + size // 3 // PAGE * PAGE)
    starts.append(reserve(size, mmap.PROT_READ))
    # Bigger than ckpt reads of a job's files.
    with open(f"{directory}/weights", "ab+") as file:
        file.truncate(size + (64 << 30))
        starts.append(reserve(size, mmap.PROT_READ, mmap.MAP_PRIVATE, file.fileno()))
    if not fork(1):
        # The kernel counts each of these by itself, and then joins them.
        starts.append(reserve(size, 0))
        for at in range(0, size, 1 << 30):
            mark(reserve(1 << 30, WRITABLE, PRIVATE | FIXED, at=starts[-1] + at))
    used = addresses_in_use()
    resource.setrlimit(resource.RLIMIT_AS, (used + used // 128,) * 2)
    before = [protections_within(start, start + size) for start in starts]

    def check():
        is_same = before == [protections_within(start, start + size) for start in starts]
        for address in marks:
            libc.mprotect(address, PAGE, mmap.PROT_READ)
        return is_same and all(ctypes.string_at(at, PAGE) == b"\7" * PAGE for at in marks)

    return check


def cramped():
    """It has reserved nearly all the addresses that it may."""
    reserve(64 << 30, 0)
    resource.setrlimit(resource.RLIMIT_AS, (addresses_in_use() + 64 * MIB, resource.RLIM_INFINITY))
    return lambda: True


def bound():
    """Half of an area takes its pages from the first NUMA node."""
    bind, get_policy, by_address, only_these_nodes = 237, 239, 2, 2
    start = reserve(2 * MIB, WRITABLE)

    def call(*numbers):
        return libc.syscall(*map(ctypes.c_long, numbers))

    def policy_at(address):
        mode, nodes = ctypes.c_int(), (ctypes.c_ulong * 16)()
        call(get_policy, ctypes.addressof(mode), ctypes.addressof(nodes), 1024, address, by_address)
        return mode.value, nodes[0]

    first_node = ctypes.c_ulong(1)
    assert call(bind, start, MIB, only_these_nodes, ctypes.addressof(first_node), 64, 0) == 0
    return lambda: [policy_at(start), policy_at(start + MIB)] == [(only_these_nodes, 1), (0, 0)]


def keys(other_copy):
    """Draws from two copies of OpenSSL, on two threads of two processes."""
    fork(1)
    other = ctypes.CDLL(other_copy, os.RTLD_DEEPBIND)
    thread = ThreadPoolExecutor(1)
    flag, secret = (mmap.mmap(-1, size * PAGE, flags=PRIVATE) for size in (3, 1))
    flag.madvise(WIPE_ON_FORK, PAGE, PAGE)
    flag[PAGE] = 1
    secret.madvise(WIPE_ON_FORK)
    secret[:32] = b"k" * 32

    def draw():
        key = ctypes.create_string_buffer(16)
        other.RAND_priv_bytes(key, len(key))
        return [key.raw.hex(), ssl.RAND_bytes(16).hex()]

    def check():
        say("keys", *thread.submit(draw).result(), *draw())
        say("flag", flag[PAGE])
        return secret[:32] == b"k" * 32

    thread.submit(draw).result()
    draw()
    return check


if __name__ == "__main__":
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    answer(globals()[sys.argv[1]](*sys.argv[2:]))
