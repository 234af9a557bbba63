#include "core/os/procfs.h"

#include <fmt/core.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>

#include "core/base/ranges.h"

namespace ckpt {
namespace {

// The fields of /proc/PID/stat after the command's name, which may hold any character.
std::vector<std::string> stat_fields(pid_t pid) {
  const std::string text = read_text(proc_path(pid, "stat")).value_or("");
  const std::size_t name_end = text.rfind(')');
  if (name_end == std::string::npos) return {};
  const auto fields = split(std::string_view(text).substr(name_end + 1), " ");
  return {fields.begin(), fields.end()};
}

pid_t to_pid(std::string_view text) { return static_cast<pid_t>(leading_number(text).value_or(0)); }

std::optional<std::string> value_in(std::string_view text, std::string_view key) {
  for (std::string_view line : split(text, "\n")) {
    if (!line.starts_with(key)) continue;
    line.remove_prefix(key.size());
    const std::size_t start = line.find_first_not_of(": \t");
    if (start == 0) continue;
    return std::string(line.substr(std::min(start, line.size())));
  }
  return std::nullopt;
}

}  // namespace

Path proc_path(pid_t pid, const std::string& entry) {
  return fmt::format("/proc/{}/{}", pid, entry);
}

std::string boot_id() { return read_text("/proc/sys/kernel/random/boot_id").value_or(""); }

bool is_under_gvisor() {
  static const bool kIsSo = ::access("/proc/sentry-meminfo", F_OK) == 0;
  return kIsSo;
}

std::optional<ProcessStatus> process_status(pid_t pid) {
  const std::vector<std::string> fields = stat_fields(pid);
  if (fields.size() < 20) return std::nullopt;
  constexpr std::uint64_t kForkedFlag = 0x40;  // PF_FORKNOEXEC
  constexpr std::size_t kExitCode = 49;
  const bool has_stop_signal = fields[0] == "T" && fields.size() > kExitCode;
  return ProcessStatus{
      {pid, leading_number(fields[19]).value_or(0)},
      fields[0][0],
      to_pid(fields[1]),
      to_pid(fields[2]),
      to_pid(fields[3]),
      (leading_number(fields[6]).value_or(0) & kForkedFlag) != 0,
      has_stop_signal ? static_cast<int>(leading_number(fields[kExitCode]).value_or(0)) : 0};
}

ProcessStatus status_or_blank(pid_t pid) { return process_status(pid).value_or(ProcessStatus()); }

bool is_alive(ProcessId id) {
  const std::optional<ProcessStatus> status = process_status(id.pid);
  // The main thread is a zombie while other threads still free the process's memory and files.
  return status && status->id == id && (!status->has_ended() || threads_of(id.pid).size() > 1);
}

bool is_viable(ProcessId id) {
  constexpr std::uint64_t kExitingFlag = 0x4;  // PF_EXITING
  const std::vector<std::string> fields = stat_fields(id.pid);
  const std::uint64_t pending = keyed_number(proc_path(id.pid, "status"), "ShdPnd", 16).value_or(0);
  return fields.size() > 6 && (leading_number(fields[6]).value_or(0) & kExitingFlag) == 0 &&
         (pending & (1U << (SIGKILL - 1U))) == 0 && is_alive(id);
}

std::optional<std::string> keyed_value(const Path& file, std::string_view key) {
  return value_in(read_text(file).value_or(""), key);
}

std::optional<std::uint64_t> keyed_number(const Path& file, std::string_view key, int base) {
  return leading_number(keyed_value(file, key).value_or(""), base);
}

std::uint64_t OpenFile::number(std::string_view key, int base) const {
  return leading_number(value_in(info, key).value_or(""), base).value_or(0);
}

std::vector<pid_t> all_processes() {
  std::vector<pid_t> all;
  for (const std::string& name : list_directory("/proc")) {
    if (const pid_t pid = to_pid(name)) all.push_back(pid);
  }
  return all;
}

std::vector<pid_t> threads_of(pid_t pid) {
  std::vector<pid_t> threads = transformed(list_directory(proc_path(pid, "task")), to_pid);
  std::sort(threads.begin(), threads.end());
  return threads;
}

std::vector<pid_t> process_tree(pid_t root) {
  std::vector<pid_t> tree = {root};
  for (std::size_t i = 0; i < tree.size(); ++i) {
    for (const pid_t thread : threads_of(tree[i])) {
      const Path children = proc_path(tree[i], fmt::format("task/{}/children", thread));
      for (const pid_t child : transformed(lines_of(children, " \n"), to_pid)) {
        // gVisor also lists the threads of each child.
        if (!is_under_gvisor() || keyed_number(proc_path(child, "status"), "Tgid") == child)
          tree.push_back(child);
      }
    }
  }
  return tree;
}

std::vector<std::string> command_of(pid_t pid) {
  constexpr std::size_t kBytesMax = 4096;
  const std::string text = read_text(proc_path(pid, "cmdline")).value_or("").substr(0, kBytesMax);
  const auto words = split(text, std::string_view("\0", 1));
  return {words.begin(), words.end()};
}

std::optional<std::string> variable_of(pid_t pid, const std::string& name) {
  for (const std::string& entry : lines_of(proc_path(pid, "environ"), {"\0", 1})) {
    if (entry.starts_with(name + "=")) return entry.substr(name.size() + 1);
  }
  return std::nullopt;
}

std::vector<MemoryRegion> memory_map_of(pid_t pid) {
  const std::string text = read_text(proc_path(pid, "maps")).value_or("");
  std::vector<MemoryRegion> regions;
  for (const std::string_view line : split(text, "\n")) {
    const auto columns = split(line, " ");
    if (columns.size() < 5) continue;
    regions.push_back({leading_number(columns[0], 16).value_or(0),
                       leading_number(line.substr(line.find('-') + 1), 16).value_or(0),
                       std::string(columns[1]), leading_number(columns[2], 16).value_or(0),
                       leading_number(columns[4]).value_or(0),
                       columns.size() > 5 ? std::string(columns[5].data(), line.end()) : ""});
  }
  return regions;
}

std::vector<OpenFile> open_files_of(pid_t pid) {
  std::vector<OpenFile> files;
  for (const std::string& name : list_directory(proc_path(pid, "fd"))) {
    const Path link = proc_path(pid, "fd/" + name);
    const Path target = link_target(link);
    const std::string info = read_text(proc_path(pid, "fdinfo/" + name)).value_or("");
    const auto flags = leading_number(value_in(info, "flags").value_or(""), 8);
    if (target.empty() || !flags) continue;
    files.push_back({to_pid(name), static_cast<int>(*flags), target, info, stat_of(link), pid});
  }
  return files;
}

pid_t tracer_of(pid_t pid) {
  return static_cast<pid_t>(keyed_number(proc_path(pid, "status"), "TracerPid").value_or(0));
}

pid_t inner_id(pid_t thread) {
  const std::string status = read_text(proc_path(thread, "status")).value_or("");
  // gVisor has no NSpid.
  const std::string ids =
      value_in(status, "NSpid").value_or(status.empty() ? "0" : std::to_string(thread));
  return to_pid(split(ids, " \t").back());
}

pid_t thread_by_inner_id(pid_t pid, pid_t inner) {
  for (const pid_t thread : threads_of(pid)) {
    if (inner_id(thread) == inner) return thread;
  }
  return 0;
}

UniqueFd copy_descriptor(pid_t pid, int fd) {
  const UniqueFd handle(static_cast<int>(::syscall(SYS_pidfd_open, pid, 0)));
  if (!handle) return {};
  return UniqueFd(static_cast<int>(::syscall(SYS_pidfd_getfd, handle.get(), fd, 0)));
}

void send_signal(ProcessId id, int signal) {
  // Opened first and checked second, the descriptor can only mean the right process.
  const UniqueFd handle(static_cast<int>(::syscall(SYS_pidfd_open, id.pid, 0)));
  if (handle && is_alive(id)) ::syscall(SYS_pidfd_send_signal, handle.get(), signal, nullptr, 0);
}

}  // namespace ckpt
