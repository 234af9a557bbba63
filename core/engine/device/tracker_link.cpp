#include "core/engine/device/tracker_link.h"

#include <fmt/format.h>

#include "core/base/log.h"
#include "core/base/wait.h"
#include "core/gpu/gpu_host.h"
#include "core/os/remote_call.h"
#include "core/os/subprocess.h"
#include "core/tracker/message.h"

namespace ckpt {
namespace {

using tracker::Command;

constexpr std::int32_t kOutOfMemory = 2;
constexpr std::chrono::microseconds kExitPollInterval(200);

template <typename Entry>
std::vector<Entry> read_table(pid_t pid, std::uint64_t address, std::uint32_t count) {
  if (count > kExtentsMax) throw tracker_error(pid, "reports more memory than a snapshot can have");
  std::vector<Entry> entries(count);
  if (count > 0) read_remote(pid, address, std::as_writable_bytes(std::span(entries)));
  return entries;
}

bool is_status(pid_t pid, std::uint64_t address) {
  std::uint64_t magic = 0;
  return try_read_remote(pid, address, std::as_writable_bytes(std::span(&magic, 1))) &&
         magic == tracker::Status::kMagic;
}

bool is_consistent(const ChunkTable& table) {
  std::uint64_t next = 0;
  for (std::uint32_t number = 0; number < table.allocations.size(); ++number) {
    const tracker::AllocationInfo& allocation = table.allocations[number];
    if (allocation.gpu >= tracker::kGpusMax || allocation.first_chunk != next ||
        next + allocation.chunks > table.chunks.size()) {
      return false;
    }
    for (const std::uint64_t end = next + allocation.chunks; next < end; ++next) {
      const tracker::ChunkInfo& chunk = table.chunks[next];
      if (chunk.allocation != number || chunk.original > next) return false;
    }
  }
  return next == table.chunks.size();
}

}  // namespace

std::vector<GpuUse> ChunkTable::parts(const tracker::Status& status) const {
  std::vector<GpuUse> found;
  for (std::uint32_t i = 0; i < allocations.size(); ++i) {
    if (i == 0 || allocations[i].gpu != allocations[i - 1].gpu)
      found.push_back({uuid_text(status.gpus[allocations[i].gpu].uuid)});
    found.back().bytes += bytes_of(i);
  }
  return found;
}

std::string uuid_text(const std::array<std::uint8_t, 16>& uuid) {
  std::string text = fmt::format("{:02x}", fmt::join(uuid, ""));
  for (const std::size_t at : {20, 16, 12, 8}) text.insert(at, "-");
  return "GPU-" + text;
}

std::string failed_call(const tracker::Reply& reply) {
  return printable({reply.call.data(), ::strnlen(reply.call.data(), reply.call.size())});
}

Error tracker_error(pid_t pid, const std::string& problem) {
  return {Outcome::kUndone, fmt::format("the tracker in process {} {}", pid, problem),
          "Look for the driver's reason in dmesg (NVRM, Xid). --engine stream does without it.",
          ErrorId::kInjectionFailed};
}

std::optional<TrackerLink> TrackerLink::find(const CudaProcess& process) {
  const pid_t pid = process.id.pid;
  // A command looks several times, and reading a big job's map takes milliseconds.
  thread_local std::optional<std::pair<std::uint64_t, std::uint64_t>> last_found;
  if (last_found && is_status(pid, last_found->second))
    return TrackerLink(process, last_found->first, last_found->second);
  const std::vector<MemoryRegion> map = memory_map_of(pid);
  for (const char* prefix : {"memfd:", ""}) {
    for (const MemoryRegion& library :
         libraries_named(map, prefix + std::string(tracker::kLibraryName))) {
      const auto status = find_symbol(pid, library.begin, tracker::kStatusSymbol);
      if (!status || !is_status(pid, *status)) continue;
      last_found = {library.begin, *status};
      return TrackerLink(process, library.begin, *status);
    }
  }
  return std::nullopt;
}

tracker::Status TrackerLink::status() const {
  try {
    return read_remote<tracker::Status>(id_.pid, status_);
  } catch (const Error&) {
    if (!is_viable(id_)) throw death_of(id_.pid);
    throw;
  }
}

template <typename Value>
std::optional<Value> TrackerLink::value_of(const char* symbol) const {
  const auto address = find_symbol(id_.pid, base_, symbol);
  Value value{};
  if (!address || !try_read_remote(id_.pid, *address, std::as_writable_bytes(std::span(&value, 1))))
    return std::nullopt;
  return value;
}

std::optional<parking::Condition> TrackerLink::condition() const {
  return value_of<parking::Condition>(parking::kConditionSymbol);
}

std::string TrackerLink::home() const {
  const auto home = value_of<parking::Home>(parking::kHomeSymbol).value_or(parking::Home());
  return {home.data(), ::strnlen(home.data(), home.size())};
}

std::vector<tracker::Partner> TrackerLink::partners() const {
  const tracker::Status now = status();
  auto table = read_table<tracker::Partner>(
      id_.pid, now.partners, std::min<std::uint32_t>(now.partner_count, tracker::kPartnersMax));
  std::erase_if(table, [](const tracker::Partner& entry) { return entry.id == 0; });
  return table;
}

void TrackerLink::wait_until_idle() const {
  poll_until([this] { return !is_viable(id_) || status().is_busy == 0; },
             fmt::format("the tracker in process {} to finish an earlier command", id_.pid), {},
             Duration(1));
}

void TrackerLink::connect() {
  const pid_t pid = id_.pid;
  if (status().protocol > tracker::kProtocol) {
    throw Error(Outcome::kRefused, fmt::format("process {} has the tracker of a later ckpt", pid),
                "Use the ckpt release that started it.", ErrorId::kVersionMismatch);
  }
  const auto entry = find_symbol(pid, base_, tracker::kEntrySymbol);
  if (!entry) throw tracker_error(pid, "has no entry point");
  std::int32_t number = -ENOSYS;
  {
    Tracee thread(driver_thread_);
    RemoteCaller caller(pid, thread);
    const std::uint64_t address = caller.push(bytes_of(number));
    caller.call(*entry, {address});
    number = read_remote<std::int32_t>(pid, address);
  }
  if (number < 0) throw os_error(fmt::format("start a thread in process {}", pid), -number);
  UniqueFd socket = copy_descriptor(pid, number);
  // The job chose this number. Root must not speak for it to anyone else.
  ucred peer{};
  socklen_t size = sizeof peer;
  if (::getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0 || peer.pid != pid)
    throw tracker_error(pid, "has lost its socket");
  socket_ = std::move(socket);
  session_thread_ =
      thread_by_inner_id(pid, call({.command = Command::kHello, .cpus = cpus_}).reply.thread);
}

Error TrackerLink::failure_of(const tracker::Reply& reply) const {
  const std::string call = failed_call(reply);
  if (reply.code == kOutOfMemory) {
    return {Outcome::kUndone,
            fmt::format("process {} is out of GPU memory, or of memory to pin ({})", id_.pid, call),
            "Free some memory on the GPU.", ErrorId::kGpuFull};
  }
  if (reply.code == tracker::kNoHostResources) {
    return {Outcome::kUndone, fmt::format("process {} is out of memory ({})", id_.pid, call),
            "Raise its memory limit, and its ulimit -v and -n.", ErrorId::kNoMemory};
  }
  if (reply.code == tracker::kLenderLives) {
    return {Outcome::kUndone,
            fmt::format("process {} needs GPU memory from a process that was left out", id_.pid),
            "Give the PID of the job's top process.", ErrorId::kGpuMemoryShared};
  }
  if (reply.code == tracker::kLoanWithoutContext) {
    return {Outcome::kUndone,
            fmt::format("process {} shares memory of a GPU whose primary context it does not use",
                        id_.pid),
            "Have it call cudaSetDevice or cuDevicePrimaryCtxRetain for that GPU.",
            ErrorId::kGpuMemoryShared};
  }
  if (reply.code == tracker::kWrongBytes) {
    return tracker_error(id_.pid, fmt::format("found that chunk {} of its GPU memory had changed "
                                              "while the job was paused",
                                              reply.chunk));
  }
  return tracker_error(id_.pid, fmt::format("failed at {} with error {}", call, reply.code));
}

TrackerLink::Answer TrackerLink::call(const tracker::Request& request,
                                      std::span<const int> descriptors, std::int32_t expected) {
  Answer answer;
  try {
    if (!socket_) connect();
    const bool is_sent = tracker::send_message(socket_.get(), request, descriptors);
    WaitNotice notice(fmt::format("the tracker in process {}", id_.pid));
    // A child of the job's may have the other end too, so a death need not close it.
    while (is_sent && !wait_readable(socket_.get(), kPollInterval) && is_viable(id_)) {
      if (give_up_ != nullptr && *give_up_) throw os_error("wait for the tracker", ECANCELED);
      notice.tick();
    }
    if (!is_sent ||
        !tracker::receive_message(socket_.get(), answer.reply, answer.descriptors, MSG_DONTWAIT)) {
      throw tracker_error(id_.pid, "has closed its socket");
    }
  } catch (const Error&) {
    socket_.reset();
    if (!is_viable(id_)) throw death_of(id_.pid);
    throw;
  }
  if (answer.reply.code != 0 && answer.reply.code != expected) throw failure_of(answer.reply);
  return answer;
}

ChunkTable TrackerLink::call_for_table(Command command, std::uint32_t first) {
  const tracker::Reply reply = call({command, first}).reply;
  ChunkTable table{
      read_table<tracker::AllocationInfo>(id_.pid, reply.allocations, reply.allocation_count),
      read_table<tracker::ChunkInfo>(id_.pid, reply.chunks, reply.chunk_count)};
  if (!is_consistent(table)) throw tracker_error(id_.pid, "reports impossible memory");
  return table;
}

void TrackerLink::begin_visit() {
  call({Command::kDescribe});  // for a session, whose end is sure to end the visit
  write_remote(id_.pid, visit_address(), bytes_of(std::uint32_t{1}));
}

bool TrackerLink::is_visit_unwanted() const {
  tracker::Status now;
  return try_read_remote(id_.pid, status_, std::as_writable_bytes(std::span(&now, 1))) &&
         now.welcome == tracker::Welcome::kOutstayed;
}

void TrackerLink::end_visit() const {
  if (!is_viable(id_)) return;
  log::if_fails(log::detail,
                [this] { write_remote(id_.pid, visit_address(), bytes_of(std::uint32_t{0})); });
}

void TrackerLink::end_session(bool wait) {
  socket_.reset();
  const Path thread = proc_path(id_.pid, fmt::format("task/{}", std::exchange(session_thread_, 0)));
  for (WaitNotice notice("the tracker's thread to end");
       wait && ::access(thread.c_str(), F_OK) == 0 && is_viable(id_); notice.tick()) {
    std::this_thread::sleep_for(kExitPollInterval);
  }
}

}  // namespace ckpt
