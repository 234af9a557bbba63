"""A ring of ranks that share GPU memory, on the driver's API alone: `ranks.py COUNT WAY...`.

Rank n uses GPU n, as far as there are GPUs. Each answers as the jobs of jobs.py do. A check proves
that each rank still sees what its neighbour wrote, and that a new write gets through too.
"""

import ctypes
import itertools
import mmap
import os
import random
import signal
import socket
import sys
import threading
import time
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

from jobs import IpcHandle, answer

MIB = 1 << 20
SIZE = 4 * MIB
PIECE = MIB // 8
ZERO = c_uint64(0)
ON_DEVICE, ON_HOST_NODE = 1, 3
BY_DESCRIPTOR = 1

# The simulated driver has a twin of it.
MEET = b"""
.version 6.0
.target sm_50
.address_size 64
.visible .entry meet(.param .u64 mine, .param .u64 theirs) {
  .reg .u32 count, seen;
  .reg .u64 at;
  .reg .pred is_behind;
  ld.param.u64 at, [mine];
  ld.volatile.global.u32 count, [at];
  add.u32 count, count, 1;
  st.volatile.global.u32 [at], count;
  membar.sys;
  ld.param.u64 at, [theirs];
again:
  ld.volatile.global.u32 seen, [at];
  setp.lt.u32 is_behind, seen, count;
  @is_behind bra again;
}"""


class Driver:
    """Raises unless a call succeeds."""

    library = ctypes.CDLL("libcuda.so.1")

    def __getattr__(self, name):
        def call(*arguments):
            code = getattr(self.library, name)(*arguments)
            assert code == 0, f"{name} gave {code}"

        return call


cuda = Driver()


def made_by(function, *arguments, kind=c_uint64):
    result = kind()
    function(byref(result), *arguments)
    return result


def write(address, data):
    cuda.cuMemcpyHtoD_v2(c_uint64(address), data, c_size_t(len(data)))
    cuda.cuCtxSynchronize()


def read(address, size):
    found = ctypes.create_string_buffer(size)
    cuda.cuMemcpyDtoH_v2(found, c_uint64(address), c_size_t(size))
    return found.raw


def fill(address, size, seed):
    """Returns the check of it. No copy stays on the host."""
    for at in range(0, size, PIECE):
        write(address + at, random.Random(f"{seed}{at}").randbytes(PIECE))
    return lambda: all(
        read(address + at, PIECE) == random.Random(f"{seed}{at}").randbytes(PIECE)
        for at in range(0, size, PIECE)
    )


def allocate(size):
    return made_by(cuda.cuMemAlloc_v2, c_size_t(size)).value


def create(location=ON_DEVICE, number=0, handle_types=BY_DESCRIPTOR):
    properties = (c_int * 8)(1, handle_types, location, number)
    return made_by(cuda.cuMemCreate, c_size_t(SIZE), properties, ZERO)


def reserve():
    return made_by(cuda.cuMemAddressReserve, c_size_t(SIZE), ZERO, ZERO, ZERO)


def export(handle):
    fd = c_int()
    cuda.cuMemExportToShareableHandle(byref(fd), handle, BY_DESCRIPTOR, ZERO)
    return fd.value


def ipc_handle_of(address):
    return bytes(made_by(cuda.cuIpcGetMemHandle, c_uint64(address), kind=IpcHandle))


def open_ipc(handle):
    return made_by(cuda.cuIpcOpenMemHandle_v2, IpcHandle.from_buffer_copy(handle), 1).value


class Rank:
    """Each method that is a WAY sets something up, and returns its check."""

    def __init__(self, number, count, links):
        self.number, self.count = number, count
        self.links = links
        self.to_next, self.from_last = self.new_links()
        cuda.cuInit(0)
        self.gpu = number % made_by(cuda.cuDeviceGetCount, kind=c_int).value
        self.context = made_by(cuda.cuDevicePrimaryCtxRetain, self.gpu)
        cuda.cuCtxSetCurrent(self.context)

    def new_links(self):
        pairs = self.links.pop()
        return pairs[self.number][0], pairs[self.number - 1][1]

    def pass_on(self, message):
        self.to_next.send(message)
        return self.from_last.recv(256)

    def barrier(self):
        for _ in range(self.count):
            self.pass_on(b".")

    def map(self, handle, address=None):
        address = address or reserve()
        cuda.cuMemMap(address, c_size_t(SIZE), ZERO, handle, ZERO)
        access = (c_int * 3)(ON_DEVICE, self.gpu, 3)
        cuda.cuMemSetAccess(address, c_size_t(SIZE), access, c_size_t(1))
        return address.value

    def pass_descriptor(self, fd):
        socket.send_fds(self.to_next, [b"."], [fd])
        os.close(fd)
        return socket.recv_fds(self.from_last, 1, 1)[1][0]

    def open(self, fd):
        handle = made_by(cuda.cuMemImportFromShareableHandle, c_uint64(fd), BY_DESCRIPTOR)
        os.close(fd)
        address = self.map(handle)
        cuda.cuMemRelease(handle)
        return address

    def both_ways(self, own, borrowed, size=SIZE):
        """The lender writes the first MiB, and the borrower the last."""
        expected = {}

        def exchange():
            for mine, theirs in ((own, borrowed), (borrowed + size - MIB, own + size - MIB)):
                seed = os.urandom(8)
                write(mine, random.Random(seed).randbytes(MIB))
                out, back = (self.to_next, self.from_last)[:: 1 if mine == own else -1]
                out.send(seed)
                expected[theirs] = random.Random(back.recv(8)).randbytes(MIB)

        def holds():
            is_right = all(read(at, MIB) == data for at, data in expected.items())
            self.barrier()
            return is_right

        exchange()
        return lambda: all([holds(), exchange() or holds()])

    def descriptor(self, location=ON_DEVICE):
        """As NCCL shares its buffers."""
        handle = create(location, self.gpu if location == ON_DEVICE else 0)
        own = self.map(handle)
        return self.both_ways(own, self.open(self.pass_descriptor(export(handle))))

    def host(self):
        return self.descriptor(ON_HOST_NODE)

    def ipc(self, size=SIZE):
        own = allocate(size)
        handle = self.pass_on(ipc_handle_of(own))
        borrowed = open_ipc(handle)
        assert open_ipc(handle) == borrowed
        cuda.cuIpcCloseMemHandle(c_uint64(borrowed))
        return self.both_ways(own, borrowed, size)

    def big_ipc(self):
        """The tracker makes it of several pieces."""
        return self.ipc(260 * MIB)

    def abandoned(self):
        """Its maker has let go of it."""
        handle = create(number=self.gpu)
        borrowed = self.open(self.pass_descriptor(export(handle)))
        cuda.cuMemRelease(handle)
        return fill(borrowed, SIZE, os.urandom(8))

    def opened_later(self, is_in_flight):
        """Each check opens a descriptor that the one before has sent, and frees its memory."""
        out, back = self.new_links()
        waiting = []

        def send():
            handle, seed = create(number=self.gpu), os.urandom(8)
            address = self.map(handle)
            write(address, random.Random(seed).randbytes(SIZE))
            socket.send_fds(out, [seed], [fd := export(handle)])
            os.close(fd)
            cuda.cuMemUnmap(c_uint64(address), c_size_t(SIZE))
            cuda.cuMemRelease(handle)
            if not is_in_flight:
                waiting.append(socket.recv_fds(back, 8, 1))

        def check():
            seed, (fd,), *_ = waiting.pop() if waiting else socket.recv_fds(back, 8, 1)
            address = self.open(fd)
            found = read(address, SIZE)
            cuda.cuMemUnmap(c_uint64(address), c_size_t(SIZE))
            send()
            return found == random.Random(seed).randbytes(SIZE)

        send()
        return check

    def unopened(self):
        return self.opened_later(is_in_flight=False)

    def in_flight(self):
        return self.opened_later(is_in_flight=True)

    def events(self):
        """Nothing but the event orders the last rank's write before this one's read."""
        untimed_and_shared = 6
        own, stream = allocate(SIZE), made_by(cuda.cuStreamCreate, 1)
        event = made_by(cuda.cuEventCreate, untimed_and_shared)
        borrowed = open_ipc(self.pass_on(ipc_handle_of(own)))
        handle = IpcHandle()
        cuda.cuIpcGetEventHandle(byref(handle), event)
        theirs = made_by(cuda.cuIpcOpenEventHandle, IpcHandle(tuple(self.pass_on(bytes(handle)))))
        copy, other_stream = allocate(SIZE), made_by(cuda.cuStreamCreate, 1)

        def record():
            word = os.urandom(4)
            value = ctypes.c_uint(int.from_bytes(word, "little"))
            cuda.cuMemsetD32Async(c_uint64(own), value, c_size_t(SIZE // 4), stream)
            cuda.cuEventRecord(event, stream)
            return self.pass_on(word)

        def arrives(word):
            cuda.cuStreamWaitEvent(other_stream, theirs, 0)
            places = c_uint64(copy), c_uint64(borrowed)
            cuda.cuMemcpyDtoDAsync_v2(*places, c_size_t(SIZE), other_stream)
            cuda.cuStreamSynchronize(other_stream)
            cuda.cuEventSynchronize(theirs)
            cuda.cuEventQuery(theirs)
            self.barrier()
            return read(copy, SIZE) == word * (SIZE // 4)

        words = [record()]
        return lambda: all([arrives(words.pop()), words.append(record()) or arrives(words[0])])

    def segment(self):
        """As NCCL's are: in /dev/shm, pinned, and unlinked once the neighbour has it."""
        path = f"/dev/shm/nccl-test{os.getpid()}"

        def pinned(name):
            with open(name, "ab+") as file:
                file.truncate(SIZE)
                memory = mmap.mmap(file.fileno(), 0)
            address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
            cuda.cuMemHostRegister_v2(c_uint64(address), c_size_t(SIZE), 3)
            return memory, address

        own, borrowed = pinned(path), pinned(self.pass_on(path.encode()))
        self.barrier()
        os.unlink(path)
        check = self.both_ways(own[1], borrowed[1])
        return lambda: check() and not own[0].closed and not borrowed[0].closed

    def weights(self):
        """The same on every rank."""
        return fill(allocate(16 * MIB), 16 * MIB, 0)

    def meeting(self):
        """A stream, a launch on it that waits for the last rank's, and a count of those."""
        own, stream = allocate(SIZE), made_by(cuda.cuStreamCreate, 1)
        write(own, bytes(4))
        words = c_uint64(own), c_uint64(open_ipc(self.pass_on(ipc_handle_of(own))))
        arguments = (c_void_p * 2)(*map(ctypes.addressof, words))
        kernel = made_by(cuda.cuModuleGetFunction, made_by(cuda.cuModuleLoadData, MEET), b"meet")
        return (
            stream,
            lambda: cuda.cuLaunchKernel(kernel, *[1] * 6, 0, stream, arguments, None),
            lambda: int.from_bytes(read(words[0].value, 4), "little"),
        )

    def collectives(self):
        """They never stop, and the ranks launch them at different times, some in a graph."""
        stream, launch, finished = self.meeting()
        cuda.cuStreamBeginCapture_v2(stream, 2)
        launch()
        launch()
        cuda.cuStreamEndCapture(stream, byref(graph := c_uint64()))
        instance = made_by(cuda.cuGraphInstantiateWithFlags, graph, ZERO)
        verdicts = []

        def run():
            cuda.cuCtxSetCurrent(self.context)
            while True:
                for step in (launch, lambda: cuda.cuGraphLaunch(instance, stream)) * 2:
                    time.sleep(random.random() / 100)
                    step()
                cuda.cuStreamSynchronize(stream)
                verdicts.append(finished() == 6 * (len(verdicts) + 1))

        def check():
            wanted = len(verdicts) + 2
            while len(verdicts) < wanted and thread.is_alive():
                time.sleep(0.005)
            return thread.is_alive() and all(verdicts)

        (thread := threading.Thread(target=run, daemon=True)).start()
        return check

    def straggler(self):
        """After its first check, rank 0 waits in a collective. The others join in the next."""
        stream, launch, finished = self.meeting()
        turns = itertools.count()

        def check():
            turn = next(turns)
            if turn == (0 if self.number == 0 else 1):
                launch()
            if turn > 0:
                cuda.cuStreamSynchronize(stream)
            return turn == 0 or finished() == 1

        return check

    def small_ipc(self):
        """Too small for the tracker."""
        open_ipc(self.pass_on(ipc_handle_of(allocate(4096))))
        return lambda: True

    def until_checked(self, undo):
        """For something that stands in the way until the first check."""
        steps = [undo]
        return lambda: not steps or not steps.pop()()

    def fabric(self):
        by_fabric = 8
        handle = create(number=self.gpu, handle_types=by_fabric)
        cuda.cuMemExportToShareableHandle(IpcHandle().opaque, handle, by_fabric, ZERO)
        return self.until_checked(lambda: cuda.cuMemRelease(handle))

    def multicast(self):
        handle = made_by(cuda.cuMulticastCreate, (c_uint64 * 4)(self.count, SIZE, BY_DESCRIPTOR))
        return self.until_checked(lambda: cuda.cuMemRelease(handle))

    def dma_buffer(self):
        address = c_uint64(allocate(SIZE))
        fd = made_by(cuda.cuMemGetHandleForAddressRange, address, c_size_t(SIZE), 1, ZERO)
        return self.until_checked(lambda: os.close(fd.value) or cuda.cuMemFree_v2(address))

    def own_host_memory(self):
        handle = create(ON_HOST_NODE)
        address = c_uint64(self.map(handle))
        cuda.cuMemSetAccess(address, c_size_t(SIZE), (c_int * 3)(ON_HOST_NODE, 0, 3), c_size_t(1))
        cuda.cuMemRelease(handle)
        return self.until_checked(lambda: cuda.cuMemUnmap(address, c_size_t(SIZE)))

    def host_pool(self):
        pool = made_by(cuda.cuMemPoolCreate, (c_int * 22)(1, 0, ON_HOST_NODE, 0))
        made_by(cuda.cuMemAllocFromPoolAsync, c_size_t(SIZE), pool, None)
        cuda.cuCtxSynchronize()
        return lambda: True

    def write_combined(self):
        """In /proc it looks like the last two."""
        return fill(made_by(cuda.cuMemHostAlloc, c_size_t(SIZE), 4).value, SIZE, 0)

    def host_at_an_older_address(self):
        address, handle = reserve(), create(ON_HOST_NODE)
        self.map(handle, address)
        cuda.cuMemRelease(handle)
        return self.until_checked(lambda: cuda.cuMemUnmap(address, c_size_t(SIZE)))


def main(count, *ways):
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    links = [[socket.socketpair(type=socket.SOCK_SEQPACKET) for _ in range(count)] for _ in "abc"]
    number = next((number for number in range(1, count) if os.fork() == 0), 0)
    rank = Rank(number, count, links)
    checks = [getattr(rank, way)() for way in ways]
    rank.barrier()
    answer(lambda: all([check() for check in checks]))


if __name__ == "__main__":
    main(int(sys.argv[1]), *sys.argv[2:])
