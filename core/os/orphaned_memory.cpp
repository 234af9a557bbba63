#include "core/os/orphaned_memory.h"

#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>

#include "core/base/error.h"
#include "core/base/units.h"
#include "core/os/subprocess.h"

namespace ckpt {
namespace {

UniqueFd open_userfaultfd() {
  UniqueFd faults(static_cast<int>(::syscall(SYS_userfaultfd, O_CLOEXEC | O_NONBLOCK)));
  uffdio_api api{.api = UFFD_API};
  if (faults && ::ioctl(faults.get(), UFFDIO_API, &api) != 0) faults.reset();
  return faults;
}

uffdio_range fault_range_of(const Mapping& mapping) {
  return {reinterpret_cast<std::uintptr_t>(mapping.bytes().data()), mapping.bytes().size()};
}

}  // namespace

bool OrphanedMemory::is_possible() { return static_cast<bool>(open_userfaultfd()); }

OrphanedMemory::OrphanedMemory(UniqueFd memory, std::uint64_t address)
    : memory_(std::move(memory)), faults_(open_userfaultfd()), trap_(Mapping::anonymous(4 * kKiB)) {
  const std::string what = "keep a copy of the job's memory";
  uffdio_register trap{.range = fault_range_of(trap_), .mode = UFFDIO_REGISTER_MODE_MISSING};
  if (!faults_ || ::ioctl(faults_.get(), UFFDIO_REGISTER, &trap) != 0) throw os_error(what, errno);
  reader_ = std::thread([this, address] {
    // With a signal pending, the thread would spin in the kernel instead of sleeping.
    sigset_t all;
    ::sigfillset(&all);
    ::pthread_sigmask(SIG_BLOCK, &all, nullptr);
    read(address, trap_.bytes().first(1));
  });
  if (wait_readable(faults_.get(), std::chrono::seconds(2))) return;
  let_go();
  reader_.join();
  throw os_error(what, ETIMEDOUT);
}

OrphanedMemory::~OrphanedMemory() {
  let_go();
  reader_.join();
}

void OrphanedMemory::let_go() const {
  is_held_ = false;
  uffdio_range trap = fault_range_of(trap_);
  ::ioctl(faults_.get(), UFFDIO_UNREGISTER, &trap);
  // In case the thread came to the page while that was under way.
  ::ioctl(faults_.get(), UFFDIO_WAKE, &trap);
}

}  // namespace ckpt
