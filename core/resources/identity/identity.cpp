#include "core/resources/identity/identity.h"

#include <fcntl.h>
#include <fmt/ranges.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <csignal>
#include <set>

#include "core/base/error.h"
#include "core/base/log.h"
#include "core/base/units.h"
#include "core/format/json_fields.h"
#include "core/os/interrupted_call.h"
#include "core/os/remote_descriptor.h"
#include "core/resources/kind.h"

namespace ckpt {
namespace {

constexpr const char* kFileName = "ckpt-identity";
constexpr std::string_view kNoticePrefix = "/memfd:ckpt-notify-";
constexpr const char* kGenerationKey = "CKPT_GENERATION";
constexpr const char* kSnapshotKey = "CKPT_SNAPSHOT";
constexpr const char* kDescentKey = "CKPT_DESCENT";
constexpr std::size_t kLivesMax = 16;
constexpr const char* kEscapedPrefix = "CKPT_ESCAPED_";
// The kernel starts no program with a bigger environment.
constexpr std::uint64_t kEnvironmentBytesMax = 6 * kMiB;
// Far from the numbers that the job gets next, and within what select() takes.
constexpr int kUsualDescriptor = 999;

using Values = std::map<std::string, std::string, std::less<>>;

struct Descriptors {
  explicit Descriptors(pid_t pid) {
    for (const std::string& name : list_directory(proc_path(pid, "fd"))) {
      const int fd = static_cast<int>(leading_number(name).value_or(0));
      const Path link = proc_path(pid, "fd/" + name);
      const std::string target = link_target(link);
      taken.insert(fd);
      // The job may have opened the file again, to read it.
      if (target == fmt::format("/memfd:{} (deleted)", kFileName) &&
          (lstat_of(link).st_mode & S_IWUSR) != 0)
        identities.push_back(fd);
      if (target.starts_with(kNoticePrefix))
        wanted_signals.insert(leading_number(target.substr(kNoticePrefix.size())).value_or(0));
    }
  }

  std::set<int> taken;
  std::vector<int> identities;
  std::set<std::uint64_t> wanted_signals;
};

Values read_values(pid_t pid, int fd) {
  const UniqueFd file = copy_descriptor(pid, fd);
  const char* what = "the job's values";
  // An escaped byte takes four.
  std::string text(std::min(file_size(file.get(), what), 4 * kEnvironmentBytesMax), '\0');
  text.resize(read_at(file.get(), 0, std::as_writable_bytes(std::span(text)), what));
  Values values;
  for (const std::string_view line : split(text, "\n")) {
    const std::size_t equals = line.find('=');
    if (equals != std::string_view::npos)
      values.emplace(line.substr(0, equals), line.substr(equals + 1));
  }
  return values;
}

// A value that does not fit on a line is escaped, and another key says so.
void set_value(Values& values, const KeyValue& pair) {
  const std::string key = printable(pair.key);
  const bool is_plain = printable(pair.value) == pair.value;
  values[key] = is_plain ? pair.value : escape_bytes(pair.value);
  if (is_plain) {
    values.erase(kEscapedPrefix + key);
  } else {
    values[kEscapedPrefix + key] = "1";
  }
}

UniqueFd write_values(const Values& values, bool is_limited) {
  std::string own;
  std::string users;
  for (const auto& [key, value] : values)
    (key.starts_with(kOwnKeyPrefix) ? own : users) += fmt::format("{}={}\n", key, value);
  if (is_limited && users.size() > kValueBytesMax) {
    throw Error(
        Outcome::kUndone,
        "the job's values, with those of earlier restores, exceed " + format_size(kValueBytesMax),
        "Pass the path of a file instead.", ErrorId::kTooBig);
  }
  UniqueFd fd(::memfd_create(kFileName, MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!fd) throw os_error("create the file for the job's values", errno);
  write_at(fd.get(), 0, text_bytes(own + users), "the job's values");
  ::fcntl(fd.get(), F_ADD_SEALS, F_SEAL_WRITE | F_SEAL_GROW | F_SEAL_SHRINK | F_SEAL_SEAL);
  return fd;
}

int unused_descriptor(pid_t pid, const std::set<int>& taken) {
  rlimit limit{.rlim_cur = 1024};
  ::prlimit(pid, RLIMIT_NOFILE, nullptr, &limit);
  // Handing it over takes the three lowest for a moment.
  int lowest = -1;
  for (int unused = 0; unused < 4;) unused += taken.contains(++lowest) ? 0 : 1;
  if (static_cast<rlim_t>(lowest) >= limit.rlim_cur)
    throw os_error(fmt::format("give process {} its values", pid), EMFILE);
  int fd = static_cast<int>(std::min<rlim_t>(kUsualDescriptor, limit.rlim_cur - 1));
  while (fd > lowest && taken.contains(fd)) --fd;
  return std::max(fd, lowest);
}

bool is_in_mask(pid_t pid, const char* mask, std::uint64_t signal) {
  return signal >= 1 && signal <= 64 &&
         (keyed_number(proc_path(pid, "status"), mask, 16).value_or(0) >> (signal - 1) & 1U) != 0;
}

// To the main thread if that takes it: the driver's thread runs first, before the GPU is ready.
void leave_signal(pid_t pid, int signal) {
  const bool is_blocked = is_in_mask(pid, "SigBlk", signal);
  // Python and its like run a handler only once the call has returned.
  if (!is_blocked) reenter_waiting_call(pid);
  is_blocked ? ::kill(pid, signal) : ::tgkill(pid, pid, signal);
}

// Gives the stopped `processes` their values, and leaves them the signals that tell of the restore.
// Returns the job's new generation.
std::uint64_t give_identity(const std::vector<ProcessId>& processes, const Manifest& manifest,
                            const NewIdentity& identity) {
  const pid_t top = processes.at(0).pid;
  const int signal = identity.signal.number;
  if (signal != 0 && !is_in_mask(top, "SigCgt", signal) && !is_in_mask(top, "SigBlk", signal)) {
    throw Error(Outcome::kUndone,
                fmt::format("the job's top process has no handler for signal {}", signal),
                "Give --signal one that it handles, or leave that out.", ErrorId::kSignalUnhandled);
  }
  std::vector<Descriptors> tables;
  Values values;
  for (const ProcessId& id : processes) {
    const Descriptors& table = tables.emplace_back(id.pid);
    if (values.empty() && !table.identities.empty())
      values = read_values(id.pid, table.identities[0]);
  }
  const std::uint64_t generation = leading_number(values[kGenerationKey]).value_or(0) + 1;
  if (identity.environment) {
    values.clear();
    for (const KeyValue& variable : *identity.environment) {
      if (!variable.key.starts_with(kOwnKeyPrefix)) set_value(values, variable);
    }
  }
  values[kGenerationKey] = std::to_string(generation);
  values["CKPT_INSTANCE"] = random_id();
  values[kSnapshotKey] = manifest.id;
  values[kDescentKey] = printable(fmt::format("{}", fmt::join(manifest.descent, ",")));
  for (const KeyValue& pair : identity.values) set_value(values, pair);

  const UniqueFd file = write_values(values, !identity.values.empty());
  for (std::size_t i = 0; i < processes.size(); ++i) {
    const pid_t pid = processes[i].pid;
    Descriptors& table = tables[i];
    const bool is_needed = identity.environment || !identity.values.empty() ||
                           !table.identities.empty() || !table.wanted_signals.empty();
    // One that has closed all its descriptors has done so on purpose, as a sandbox does.
    if (!is_needed && table.taken.empty()) continue;
    try {
      if (table.identities.empty()) table.identities = {unused_descriptor(pid, table.taken)};
      for (const int fd : table.identities) replace_descriptor(pid, fd, file.get(), false);
    } catch (const Error& error) {
      if (is_needed || !is_viable(processes[i])) throw;
      log::note(
          fmt::format("process {} cannot tell that it has been restored: {}", pid, error.what()));
    }
    for (const std::uint64_t wanted : table.wanted_signals) {
      if (is_caught_notice(pid, wanted)) leave_signal(pid, static_cast<int>(wanted));
    }
  }
  if (signal != 0) leave_signal(top, signal);
  return generation;
}

void tell_who_it_is(const RestoreScope& scope, const BuiltJob& job) {
  scope.report.generation = give_identity(job.processes, scope.manifest, scope.options.identity);
}

void describe_descent(const JobResources& resources, Manifest& manifest) {
  manifest.descent = descent_of(resources.tree.at(0)).lives;
}

}  // namespace

const kinds::Kind kinds::kIdentity = {.describe = describe_descent,
                                      .finish_restore = tell_who_it_is};

Descent descent_of(pid_t top) {
  const std::vector<int> files = Descriptors(top).identities;
  Values values = files.empty() ? Values() : read_values(top, files[0]);
  Descent descent{.snapshot = values[kSnapshotKey]};
  const std::vector<std::string_view> earlier = split(values[kDescentKey], ",");
  // The job could have written anything there.
  for (const std::string_view life :
       std::span(earlier).last(std::min(earlier.size(), kLivesMax - 1)))
    descent.lives.emplace_back(life.substr(0, 16));
  const std::string life =
      fmt::format("{} {} {} {}", boot_id(), stat_of(proc_path(top, "ns/pid")).st_ino, inner_id(top),
                  status_or_blank(top).id.start_time);
  descent.lives.push_back(to_hex(hash_of(text_bytes(life))).substr(0, 16));
  return descent;
}

bool is_caught_notice(pid_t pid, std::uint64_t signal) {
  return is_in_mask(pid, "SigCgt", signal) && is_notice(static_cast<int>(signal));
}

bool is_notice(int signal) {
  return signal >= 1 && signal <= SIGRTMAX && signal != SIGKILL &&
         (signal < SIGCONT || signal > SIGTTOU);
}

}  // namespace ckpt
