#include "core/criu/dump.h"

#include <fmt/core.h>

#include <algorithm>
#include <csignal>

#include "core/base/wait.h"
#include "core/criu/files.h"
#include "core/criu/image_edit.h"
#include "core/criu/passed_descriptors.h"
#include "core/criu/tcp.h"
#include "core/criu/trial.h"
#include "core/os/host.h"
#include "core/os/shelter.h"
#include "core/probe/fork_protocol.h"

namespace ckpt {
namespace {

CriuRun::Options dump_options(const Path& directory, const CriuDump::Subject& subject,
                              const ThreadProbe& probe, const LateMemory* late) {
  std::vector<std::string> arguments = {
      "--tree", std::to_string(subject.is_container ? subject.root : inner_id(subject.root)),
      "--leave-running", "--skip-in-flight", "--ghost-limit", "1G",
      // To read a build ID, CRIU would break the job's leases.
      "--file-validation", "filesize"};
  if (subject.is_container) {
    arguments.insert(arguments.end(), {"--manage-cgroups=soft", "--empty-ns", "net"});
  } else {
    arguments.emplace_back("--link-remap");
  }
  if (process_status(subject.root).value_or(ProcessStatus()).session != subject.root) {
    arguments.emplace_back("--shell-job");
  }
  for (const std::string& name : subject.external) {
    arguments.insert(arguments.end(), {"--external", name});
  }
  CriuRun::Options options{
      CriuRun::Direction::kDump, directory,           arguments,
      "pre-dump,post-dump",      probe.descriptors(), subject.keeps_connections};
  if (late != nullptr) {
    options.descriptors[probe::kForkSocket] = late->probes_socket();
    options.environment = {fmt::format("{}=1", probe::kForkVariable)};
  }
  return options;
}

std::unique_ptr<LateMemory> late_memory_for(Pipeline& pipeline, const CriuDump::Subject& subject) {
  if (subject.late.bytes == 0) return nullptr;
  return std::make_unique<LateMemory>(pipeline, subject.root, subject.is_container, subject.late,
                                      CriuFileReader::left_bytes_max());
}

class StreamedDump final : public CriuDump {
 public:
  StreamedDump(const CriuProgram& program, Pipeline& pipeline, const Path& directory,
               const Subject& subject)
      : program_(program),
        pipeline_(pipeline),
        root_(process_status(subject.root).value_or(ProcessStatus()).id),
        probe_(directory, subject.is_container),
        late_(late_memory_for(pipeline, subject)),
        criu_(program, dump_options(directory, subject, probe_, late_.get()),
              subject.is_container ? Namespaces() : Namespaces::of(subject.root)) {
    // Killing CRIU while it is inside the job can kill the job.
    Shelter(subject.root).take_in(criu_.process().pid());
  }
  ~StreamedDump() override;

  ProcessId process() const override { return criu_.id(); }
  void wait_until_ready() override;
  void freeze(ChunkStore& store, std::vector<StreamInfo>& streams) override;
  ProbedThreads probed_threads() const override { return probe_.findings(); }
  std::set<std::string> watched_paths() const override;
  std::map<std::uint64_t, TcpPosition> tcp_positions() const override {
    return ckpt::tcp_positions(reader_->kept());
  }
  Namespaces make_trial_namespaces(pid_t root, const std::set<pid_t>& pids, const Path& scratch,
                                   bool is_early) override {
    return ckpt::make_trial_namespaces(program_, root, pids, scratch, is_early);
  }
  void try_restore(const Trial& trial) override;
  void drain(std::vector<StreamInfo>& streams) override;
  void release() override;
  void store_late() override;

 private:
  void check_fits_in_memory(const PidMap& pids);
  void wait_for_exit();
  void end_if_stuck(const WaitNotice& notice);
  /// Calls `is_over`, which must wait a little, until it says so.
  void watch_until(const std::function<bool()>& is_over);

  const CriuProgram program_;
  Pipeline& pipeline_;
  const ProcessId root_;
  const ThreadProbe probe_;
  std::unique_ptr<LateMemory> late_;
  CriuRun criu_;
  ChunkStore* store_ = nullptr;
  std::optional<CriuFileReader> reader_;
  std::vector<std::pair<std::string, std::uint32_t>> streams_;
  bool ready_ = false;
};

// Killing CRIU while it is inside the job can kill the job. Closed pipes make it leave properly.
StreamedDump::~StreamedDump() {
  reader_.reset();
  criu_.hang_up();
  wait_for_exit();
}

// This cannot be cancelled: the job is frozen until CRIU has gone.
void StreamedDump::wait_for_exit() {
  WaitNotice notice("CRIU to let go of the job");
  for (; !criu_.process().wait(kPollInterval); notice.tick()) end_if_stuck(notice);
}

// When a process with threads is killed under it, CRIU may wait for the main thread, which the
// kernel reports only after the others. It would wait for ever, and the job is lost already.
void StreamedDump::end_if_stuck(const WaitNotice& notice) {
  if (notice.stalled_for() < std::chrono::seconds(2)) return;
  const auto is_awaited_in_vain = [this](pid_t pid) {
    const std::optional<ProcessStatus> status = process_status(pid);
    return status && status->has_ended() && threads_of(pid).size() > 1 &&
           keyed_number(proc_path(pid, "status"), "TracerPid") == criu_.process().pid();
  };
  if (!is_viable(root_) || std::ranges::any_of(process_tree(root_.pid), is_awaited_in_vain))
    criu_.process().signal(SIGKILL);
}

void StreamedDump::wait_until_ready() {
  WaitNotice notice("CRIU to start");
  while (!ready_) {
    pipeline_.cancellation().throw_if_requested();
    notice.tick();
    const CriuRun::Event event = criu_.next_event();
    if (event.kind == CriuRun::Event::Kind::kExit) throw criu_.failure();
    ready_ = event.kind == CriuRun::Event::Kind::kHook;
  }
  if (late_) poll_until([&] { return late_->is_ready(); }, "memory", pipeline_.cancellation(), {});
}

void StreamedDump::watch_until(const std::function<bool()>& is_over) {
  for (WaitNotice notice("CRIU to dump the job"); !is_over();) {
    pipeline_.cancellation().throw_if_requested();
    store_->throw_if_failed();
    reader_->check();
    notice.tick(pipeline_.monitor().gauges().plain_bytes);
    end_if_stuck(notice);
  }
}

// The pipes refer to the job's live pages, so CRIU stays at its hook until they are empty.
void StreamedDump::freeze(ChunkStore& store, std::vector<StreamInfo>& streams) {
  wait_until_ready();
  const Clock::time_point start = Clock::now();
  criu_.proceed();
  store_ = &store;
  reader_.emplace(pipeline_, store, root_.pid, late_.get());
  watch_until([&] {
    const CriuRun::Event event = criu_.next_event();
    if (event.kind == CriuRun::Event::Kind::kExit) throw criu_.failure();
    if (event.kind == CriuRun::Event::Kind::kFile) {
      const auto stream = static_cast<std::uint32_t>(streams.size());
      streams_.emplace_back(event.name, stream);
      streams.push_back({StreamKind::kCriuFile, event.name});
      reader_->start(event.name, stream, criu_.take_pipe());
    }
    return event.kind == CriuRun::Event::Kind::kHook;
  });
  reader_->expect_no_more();
  watch_until([&] { return reader_->has_kept_all(); });
  check_inner_connections(reader_->kept());
  check_passed_descriptors(reader_->kept());
  pipeline_.monitor().trace().span(Stage::kCriu, "dump", start);
}

std::set<std::string> StreamedDump::watched_paths() const {
  using namespace criu_image;
  std::set<std::string> paths;
  const auto add = [&](Message handle) {
    // CRIU may leave out the first slash.
    const Message path = child(handle, FhEntry::kPath);
    if (!path.empty()) paths.insert(("/" / Path(path.to_string())).lexically_normal());
  };
  for (const Message& entry : messages_of(reader_->kept(), "files.img")) {
    for (const Message& watch : children(child(entry, FileEntry::kIfy), InotifyFileEntry::kWd))
      add(child(watch, InotifyWdEntry::kFHandle));
    for (const Message& mark : children(child(entry, FileEntry::kFfy), FanotifyFileEntry::kMark))
      add(child(child(mark, FanotifyMarkEntry::kIe), FanotifyInodeMarkEntry::kFHandle));
  }
  return paths;
}

void StreamedDump::try_restore(const Trial& trial) {
  run_trial(program_, reader_->kept(), trial, pipeline_.cancellation());
  check_fits_in_memory(trial.pids);
}

// A restore cannot share all that processes can, such as the pages of workers whose parent has
// ended. Only if that could matter does this wait for the pages, whose chunks tell the rest.
void StreamedDump::check_fits_in_memory(const PidMap& pids) {
  if (pids.size() < 2) return;
  const std::uint64_t room = free_memory(root_.pid);
  std::uint64_t mapped = 0;
  for (const auto& [inner, pid] : pids)
    mapped += kKiB * keyed_number(proc_path(pid, "status"), "RssAnon").value_or(0);
  if (mapped <= room) return;
  std::uint64_t taken = 0;
  for (const auto& [inner, pid] : pids) {
    for (const char* key : {"Pss_Anon", "SwapPss"})
      taken += kKiB * keyed_number(proc_path(pid, "smaps_rollup"), key).value_or(0);
  }
  // Little is shared, apart from what the two counts disagree on.
  if (mapped <= taken + std::max(room, mapped / 64)) return;

  watch_until([&] { return reader_->finish(); });
  const std::vector<Extent> extents = store_->drain();
  const std::map streams(streams_.begin(), streams_.end());
  CriuFiles files = reader_->kept();
  const std::uint64_t needed = plan_memory(files, [&](const std::string& name) {
                                 const auto stream = streams.find(name);
                                 if (stream == streams.end()) return std::vector<Piece>();
                                 return resolve_pieces(extents_of_stream(extents, stream->second),
                                                       reader_->size_of(stream->second));
                               }).private_bytes;
  if (needed <= taken + room) return;
  throw Error(Outcome::kUndone,
              fmt::format("the job runs on, since its processes could not share all their memory "
                          "again: they would need {} more, and their limit leaves {}",
                          format_size(needed - taken), format_size(room)),
              "Raise the job's memory limit. --no-trial ends the job all the same, for a restore "
              "where there is more room.",
              ErrorId::kNoMemory);
}

void StreamedDump::drain(std::vector<StreamInfo>& streams) {
  watch_until([&] { return reader_->finish(); });
  // Had CRIU died, the job would have run while its pages were being read.
  if (criu_.process().wait(Duration(0))) throw criu_.failure();
  for (const auto& [name, stream] : streams_) streams[stream].bytes = reader_->size_of(stream);
  if (!late_) reader_.reset();
}

void StreamedDump::store_late() {
  if (!late_) return;
  reader_->store_late();
  reader_.reset();
  late_.reset();
}

void StreamedDump::release() {
  const Clock::time_point start = Clock::now();
  criu_.proceed();
  wait_for_exit();
  pipeline_.monitor().trace().span(Stage::kCriu, "thaw", start);
  if (criu_.process().wait(Duration(0)) != 0) throw criu_.failure();
}

}  // namespace

std::unique_ptr<CriuDump> start_streamed_dump(const CriuProgram& program, Pipeline& pipeline,
                                              const Path& directory,
                                              const CriuDump::Subject& subject) {
  return std::make_unique<StreamedDump>(program, pipeline, directory, subject);
}

}  // namespace ckpt
