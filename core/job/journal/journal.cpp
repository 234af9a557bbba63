#include "core/job/journal/journal.h"

#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "core/criu/run.h"
#include "core/format/json_fields.h"
#include "core/os/freezer.h"

namespace ckpt {

static auto names(JobState /*state*/) {
  std::array<const char*, kStateRules.size()> all{};
  std::ranges::transform(kStateRules, all.begin(), &StateRule::stored_as);
  return all;
}

template <typename Visit>
void fields(CudaProcess& process, Visit visit) {
  visit("id", process.id);
  visit("driver_thread", process.driver_thread);
  visit("memory", process.memory);
  visit("stream", process.stream);
  visit("holder", Optional(process.holder));
}

template <typename Visit>
void fields(GpuMove& move, Visit visit) {
  visit("from", move.from);
  visit("to", move.to);
}

template <typename Visit>
void fields(PeerAddress& peer, Visit visit) {
  visit("host", peer.host);
  visit("port", peer.port);
  visit("key_file", peer.key_file);
}

// A job may be suspended by one release and resumed by the next: fields may only be added, as
// Optional.
template <typename Visit>
void fields(Journal& journal, Visit visit) {
  visit("step", journal.state);
  visit("root", journal.root);
  visit("processes", journal.processes);
  visit("cuda", journal.cuda);
  visit("gpus", journal.gpus);
  visit("criu", journal.criu);
  visit("id", journal.id);
  visit("destination", journal.destination);
  visit("spool", journal.spool);
  visit("refuges", journal.rescue_spools);
  visit("source", journal.source);
  visit("remote", journal.remote);
  visit("peer", journal.peer);
  visit("arrival", journal.arrival);
  visit("disposable", journal.disposable);
  visit("stopped", Optional(journal.stopped));
  visit("freezers", Optional(journal.freezers));
  visit("key_id", Optional(journal.key_id));
  visit("suspension", Optional(journal.suspension));
  visit("boot", Optional(journal.boot));
}

namespace {

constexpr std::string_view kSuffix = ".journal";

Path path_for(const Journal& journal, std::string_view suffix) {
  return state_directory() / fmt::format("{}{}{}", journal.root, journal.namespace_tag, suffix);
}

std::string lock_name(pid_t pid, const std::string& tag = pid_namespace_tag()) {
  return fmt::format("process-{}{}", pid, tag);
}

// It has the tag of its file's name.
std::optional<Journal> read_journal(const Path& file) {
  std::optional<Journal> journal = parse_journal(read_text(file).value_or(""));
  const std::string stem = file.stem();
  if (journal) journal->namespace_tag = stem.substr(std::min(stem.find('@'), stem.size()));
  return journal;
}

}  // namespace

std::string serialize_journal(const Journal& journal) { return to_json_value(journal).dump(2); }

std::optional<Journal> parse_journal(std::string_view text) { return try_parse_as<Journal>(text); }

std::vector<Journal> JournalStore::all() const {
  std::vector<Journal> journals;
  for (const std::string& name : list_directory(state_directory())) {
    if (!name.ends_with(kSuffix)) continue;
    if (auto journal = read_journal(state_directory() / name))
      journals.push_back(std::move(*journal));
  }
  return journals;
}

std::optional<Journal> JournalStore::find(pid_t pid) const {
  for (const Journal& journal : all()) {
    const bool member = std::ranges::any_of(
        journal.processes, [&](ProcessId other) { return other.pid == pid && is_alive(other); });
    if (member || (journal.root == pid && !journal.is_obsolete())) return journal;
  }
  return std::nullopt;
}

std::vector<Path> Journal::locations() const {
  std::vector<Path> all(rescue_spools.rbegin(), rescue_spools.rend());
  for (const Path& location : {destination, spool}) {
    if (!location.empty()) all.push_back(location);
  }
  return all;
}

void JournalStore::write(const Journal& journal) {
  make_private_directory(state_directory());
  Journal stored = journal;
  if (stored.boot.empty()) stored.boot = boot_id();
  replace_text(path_for(journal, kSuffix), serialize_journal(stored),
               rule_of(journal.state).is_synced);
}

void JournalStore::advance(Journal& journal, JobState next) {
  if (!may_follow(journal.state, next)) {
    throw std::logic_error(fmt::format("a journal cannot go from {} to {}",
                                       rule_of(journal.state).stored_as, rule_of(next).stored_as));
  }
  Journal advanced = journal;
  advanced.state = next;
  write(advanced);
  journal.state = next;
}

Path JournalStore::make_work_directory(const Journal& journal) const {
  Path directory = path_for(journal, ".work");
  remove_tree(directory);
  make_private_directory(directory);
  return directory;
}

void JournalStore::end_unnamed_processes(const Journal& journal) const {
  if (journal.state == JobState::kBuilding && journal.processes.empty())
    end_criu_and_its_work(path_for(journal, ".work"));
}

void JournalStore::close(const Journal& journal, Drafts& drafts) noexcept {
  for (const Path& freezer : journal.freezers) thaw(freezer);
  for (const Path& location : journal.locations()) drafts.clean_up(location, journal.id);
  if (journal.disposable) drafts.remove(journal.destination, journal.id);
  if (!journal.suspension.empty()) {
    drafts.clean_up(journal.source, journal.suspension);
    drafts.remove(journal.source, journal.suspension);
  }
  for (const char* suffix : {".work", ".journal.new", ".journal"})
    remove_tree(path_for(journal, suffix));
}

void JournalStore::revert(const Journal& journal, const Journal& suspension, Drafts& drafts) {
  for (const Path& location : journal.locations()) drafts.clean_up(location, journal.id);
  remove_tree(path_for(journal, ".work"));
  write(suspension);
}

bool Journal::is_obsolete() const {
  return !is_alive(criu) && std::ranges::none_of(processes, is_alive);
}

// An earlier release gave no tag in a container either. Such a journal is ours if its job is.
bool Journal::is_foreign() const {
  return namespace_tag != pid_namespace_tag() && (!namespace_tag.empty() || is_obsolete());
}

// One that an earlier release began has no tag, though the command that has taken it over may.
bool Journal::is_locked() const {
  return HostLock::is_held(lock_name(root, namespace_tag)) ||
         (namespace_tag.empty() && JobLock::is_held(root));
}

bool Journal::is_in_force() const { return !is_obsolete() || is_locked(); }

JobLock::JobLock(const std::vector<pid_t>& pids) {
  for (const pid_t pid : std::set(pids.begin(), pids.end())) {
    std::optional<HostLock> lock = HostLock::try_acquire(lock_name(pid));
    if (!lock) {
      throw Error({{pid, fmt::format("another ckpt command is working on process {}", pid),
                    "Wait until it has finished.", ErrorId::kInUse}});
    }
    locks_.push_back(std::move(*lock));
  }
}

bool JobLock::is_held(pid_t pid) { return HostLock::is_held(lock_name(pid)); }

void JournalStore::sweep(Drafts& drafts) {
  const auto is_over = [](const Journal& journal) {
    if (!journal.is_foreign()) return journal.is_obsolete();
    return journal.boot == boot_id() && has_pid_namespace_ended(journal.namespace_tag);
  };
  for (const Journal& seen : all()) {
    if (seen.is_locked() || !is_over(seen)) continue;
    const auto lock = HostLock::try_acquire(lock_name(seen.root, seen.namespace_tag));
    // Read again: its command may have gone on, or ended, before we had the lock.
    auto journal = read_journal(path_for(seen, kSuffix));
    if (!lock || !journal || !is_over(*journal)) continue;
    if (journal->is_foreign()) {
      journal->freezers.clear();  // those names, like its PIDs, mean others here
    } else {
      end_unnamed_processes(*journal);
    }
    close(*journal, drafts);
  }
  HostLock::sweep();
}

}  // namespace ckpt
