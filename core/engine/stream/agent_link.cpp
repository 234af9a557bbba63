#include "core/engine/stream/agent_link.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <fmt/core.h>
#include <sys/mman.h>

#include <algorithm>
#include <cerrno>

#include "core/base/error.h"
#include "core/base/wait.h"
#include "core/format/hash.h"
#include "core/os/remote_call.h"

namespace ckpt {
namespace {

using agent::Activity;
using agent::Handover;

// How often to look whether a call that a dead ckpt left in the job has ended.
constexpr int kTriesMax = 200;

// Named by content, so that any change to the agent replaces the ones that are out there.
const std::string& our_file_name() {
  static const std::string kName =
      agent::kFileNamePrefix + to_hex(hash_of(agent_library())).substr(0, 16);
  return kName;
}

// The loader answers a path that it has seen with the library that it loaded then, whatever the
// descriptor means now. So each agent spells its path differently.
std::string path_to_load(std::uint64_t fd) {
  std::string path = "/proc/self/fd/";
  const std::uint64_t bits = hash_of(agent_library()).low;
  for (unsigned i = 0; i < 24; ++i) path += (bits >> i & 1U) != 0 ? "./" : "//";
  return path + std::to_string(fd);
}

Error agent_error(pid_t pid, const std::string& problem) {
  return {Outcome::kUndone, fmt::format("the agent in process {} {}", pid, problem),
          "Use --engine driver.", ErrorId::kInjectionFailed};
}

Bytes c_string(const std::string& text) { return text_bytes({text.c_str(), text.size() + 1}); }

}  // namespace

AgentLink::AgentLink(pid_t pid, std::uint64_t base, std::string file, std::uint64_t handover)
    : pid_(pid), base_(base), file_(std::move(file)), handover_(handover) {}

std::vector<AgentLink> AgentLink::all_in(pid_t pid) {
  std::vector<AgentLink> agents;
  const std::string prefix = fmt::format("memfd:{}", agent::kFileNamePrefix);
  for (const MemoryRegion& library : libraries_named(memory_map_of(pid), prefix)) {
    const auto address = find_symbol(pid, library.begin, agent::kHandoverSymbol);
    if (address && read_remote<std::uint64_t>(pid, *address) == Handover::kMagic) {
      agents.push_back({pid, library.begin, library.path, *address});
    }
  }
  return agents;
}

std::optional<AgentLink> AgentLink::find(pid_t pid) {
  std::optional<AgentLink> found;
  for (const AgentLink& link : all_in(pid)) {
    const Handover handover = link.handover();
    if (handover.activity == Activity::kRetired) continue;
    // A second, empty one is left if ckpt died between loading it and the hand-over.
    if (!found || handover.image_count > 0 || handover.activity == Activity::kArmed) found = link;
  }
  return found;
}

void AgentLink::load(pid_t pid, pid_t driver_thread) {
  Tracee thread(driver_thread);
  RemoteCaller caller(pid, thread);
  const std::uint64_t dlopen = caller.libc_function("dlopen");
  const std::uint64_t fd = caller.system_call(
      "create a memfd", SYS_memfd_create, {caller.push(c_string(our_file_name())), MFD_CLOEXEC});
  std::exception_ptr failure;
  try {
    const UniqueFd file = copy_descriptor(pid, static_cast<int>(fd));
    if (!file) throw os_error(fmt::format("reach into process {}", pid), errno);
    write_all(file.get(), agent_library(), "the agent");
    caller.call(dlopen, {caller.push(c_string(path_to_load(fd))), RTLD_NOW});
  } catch (const Error&) {
    failure = std::current_exception();
  }
  caller.system_call("close a memfd", SYS_close, {fd});
  if (failure) std::rethrow_exception(failure);
}

AgentLink AgentLink::attach(pid_t pid, pid_t driver_thread) {
  const auto is_ours = [](const AgentLink& link) {
    return link.file_.find(our_file_name()) != std::string::npos;
  };
  std::optional<AgentLink> incumbent = find(pid);
  if (incumbent) {
    incumbent->thread_ = driver_thread;
    const AgentStatus status = incumbent->status();
    const bool busy = status.armed || status.copying;
    if (is_ours(*incumbent) || (busy && incumbent->handover().protocol == agent::kProtocol)) {
      return *incumbent;
    }
    if (busy) {
      throw Error(Outcome::kPaused,
                  fmt::format("another release of ckpt left process {} in mid-transfer", pid),
                  "Run `ckpt recover` of that release.", ErrorId::kJobUnfinished);
    }
  }

  std::vector<AgentLink> agents = all_in(pid);
  if (std::none_of(agents.begin(), agents.end(), is_ours)) {
    load(pid, driver_thread);
    agents = all_in(pid);
  }
  const auto ours = std::find_if(agents.begin(), agents.end(), is_ours);
  if (ours == agents.end()) {
    throw agent_error(pid, "did not load; it needs glibc 2.34 and /proc in the job");
  }
  ours->thread_ = driver_thread;
  if (incumbent)
    ours->send({.command = agent::Command::kAdopt, .predecessor = incumbent->handover_});
  return *ours;
}

Handover AgentLink::handover() const { return read_remote<Handover>(pid_, handover_); }

AgentStatus AgentLink::status() const {
  const Handover block = handover();
  AgentStatus status{block.activity == Activity::kArmed,
                     block.copying != 0,
                     {block.snapshot_id.begin(), block.snapshot_id.end()},
                     block.chunk_count,
                     thread_by_inner_id(pid_, static_cast<pid_t>(block.driver_thread))};
  status.kept_bytes = std::min(block.kept_bytes, kStreamBytesMax);
  for (std::size_t i = 0; i < block.image_count && i < block.images.size(); ++i) {
    const agent::ImageRange& image = block.images[i];
    if (image.bytes > kStreamBytesMax || image.stream_offset > kStreamBytesMax - image.bytes) {
      throw agent_error(pid_, "reports an impossible image");
    }
    status.image_bytes = std::max(status.image_bytes, image.stream_offset + image.bytes);
    status.diverted = status.diverted || image.diverted != 0;
  }
  return status;
}

std::uint64_t AgentLink::symbol(const char* name) const {
  const auto address = find_symbol(pid_, base_, name);
  if (!address) throw agent_error(pid_, fmt::format("has no {}", name));
  return *address;
}

void AgentLink::send(agent::Request request) const {
  const std::uint64_t entry = symbol(agent::kEntrySymbol);
  int answer = EBUSY;
  // Busy means a call of a ckpt that has just died, which ends by itself.
  for (int tries = 0; answer == EBUSY && tries < kTriesMax; ++tries) {
    if (tries > 0) std::this_thread::sleep_for(kPollInterval);
    Tracee thread(thread_);
    RemoteCaller caller(pid_, thread);
    const std::uint64_t address = caller.push(bytes_of(request));
    caller.call(entry, {address});
    answer = read_remote<std::int32_t>(pid_, address + offsetof(agent::Request, error_number));
  }
  if (answer != 0) throw agent_error(pid_, "failed: " + std::generic_category().message(answer));
}

UniqueFd AgentLink::descriptor(std::int32_t agent::Descriptors::*which) const {
  const std::uint64_t numbers = symbol(agent::kDescriptorsSymbol);
  UniqueFd fd;
  for (int tries = 1;; ++tries) {
    const int number = read_remote<agent::Descriptors>(pid_, numbers).*which;
    if (number < 0) return {};
    fd = copy_descriptor(pid_, number);
    if (fd) break;
    const int error_number = errno;
    // A call of a ckpt that has just died may have closed it, and be about to say so.
    if (error_number != EBADF || tries == kTriesMax)
      throw os_error(fmt::format("reach into process {}", pid_), error_number);
    std::this_thread::sleep_for(kPollInterval);
  }
  // The job chose this number. Root must not write to anything that the job itself could not.
  if (::fcntl(fd.get(), F_GET_SEALS) < 0 || (::fcntl(fd.get(), F_GETFL) & O_ACCMODE) != O_RDWR) {
    throw agent_error(pid_, "has lost its shared memory");
  }
  return fd;
}

UniqueFd AgentLink::ring_memory() const { return descriptor(&agent::Descriptors::ring); }
UniqueFd AgentLink::rescue_memory() const { return descriptor(&agent::Descriptors::rescue); }

}  // namespace ckpt
