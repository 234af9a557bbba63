#include "core/job/verbs/restore.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>

#include "core/base/log.h"
#include "core/base/scope_exit.h"
#include "core/job/journal/signals.h"
#include "core/job/migration/arrival_record.h"
#include "core/job/preflight/host_checks.h"
#include "core/job/preflight/places_in_use.h"
#include "core/job/preflight/restore_checks.h"
#include "core/job/rebuild/gpu_refill.h"
#include "core/os/cgroups.h"
#include "core/os/host.h"
#include "core/pipeline/repeated_records.h"
#include "core/pipeline/stall_watch.h"
#include "core/pipeline/verify.h"
#include "core/process/container/layer.h"
#include "core/process/kept_connections.h"
#include "core/process/shared_files.h"

namespace ckpt {
namespace {

// A closed connection holds its port for a minute.
constexpr Duration kPortWaitMax = std::chrono::seconds(70);
constexpr unsigned kThreadsForEarlyReads = 8;
// What an NVMe drive reads in the one or two seconds that pass before the GPU can take anything.
constexpr std::uint64_t kEarlyReadBytesMax = 6 * kGiB;

// The checks find a job that runs, but not one that another restore has yet to build.
std::optional<HostLock> lock_identity(const Manifest& manifest, const RestoreSite& site) {
  if (!site.is_only_copy()) return std::nullopt;
  const ProcessInfo& root = manifest.processes[0];
  const std::string command = fmt::format("{}", fmt::join(root.command, "\n"));
  std::optional<HostLock> lock = HostLock::try_acquire(
      fmt::format("restore-{}-{}", root.pid, to_hex(hash_of(text_bytes(command)))));
  if (lock) return lock;
  throw Error({{0, "another ckpt command is restoring this job",
                "Wait for it, or add --clone to run a copy beside it.", ErrorId::kJobRunning}});
}

// Clones that start together would each put back the same missing files.
std::optional<HostLock> lock_saved_files(const Manifest& manifest,
                                         const Cancellation& cancellation) {
  if (manifest.saved_paths.empty() || manifest.is_container()) return std::nullopt;
  return HostLock::acquire("files-" + to_hex(hash_of(text_bytes(manifest.saved_paths[0]))),
                           "another restore to put back the job's files", cancellation);
}

// The driver shows no progress while it reads an image from the job's memory.
Duration silence_of_gpus(const Manifest& manifest, Duration wait_for_gpu) {
  std::uint64_t bytes = 0;
  for (const GpuUse& use : gpu_needs(manifest)) bytes += use.bytes;
  return wait_for_gpu + std::chrono::seconds(bytes / kGiB);
}

Error timed_out(const Context& context, Duration timeout) {
  return {Outcome::kUndone,
          fmt::format("the restore timed out after {:g} s without progress, in the phase {}",
                      std::chrono::duration<double>(timeout).count(),
                      context.monitor().progress().phase),
          "The snapshot is unharmed. If its storage is merely slow, give a longer --timeout.",
          ErrorId::kTimeout};
}

// Whichever step meets such a death sees only that a process has gone. The kernel's count is the
// whole host's, so the step's own remedy stays.
Error blamed_on_memory(const Error& error) {
  if (error.outcome() != Outcome::kUndone && error.outcome() != Outcome::kDied) return error;
  return {Outcome::kUndone,
          fmt::format("the kernel killed a process for lack of memory, and the restore failed: {}",
                      error.what()),
          fmt::format("The snapshot is unharmed. Free memory, or raise the limit of the cgroup "
                      "that it is restored in. If dmesg names another program: {}",
                      error.remedy()),
          ErrorId::kNoMemory};
}

// A job that lived close to its cgroup's limit has left no room there for ckpt's buffers.
bool barely_fits(const Snapshot& snapshot) {
  constexpr std::uint64_t kOwnBytesMax = 256 * kMiB;
  std::set<RecordLocation> seen;
  std::uint64_t least = 0;
  std::uint64_t most = 0;
  for (const Extent& extent : snapshot.chunks.extents) {
    if (snapshot.manifest.streams[extent.stream].kind != StreamKind::kCriuFile || extent.is_zero())
      continue;
    most += extent.length;
    if (seen.insert(extent.record).second) least += extent.length;
  }
  const std::uint64_t room = free_memory(::getpid());
  return least <= room + kOwnBytesMax / 4 && room < most + kOwnBytesMax;
}

// Storage would idle during the checks, and again while the GPU waits for CRIU.
void start_reading_early(const Context& context, const Snapshot& snapshot) {
  // It costs one more copy of those bytes.
  if (context.pipeline.threads() < kThreadsForEarlyReads) return;
  std::uint64_t room = std::min(kEarlyReadBytesMax, context.memory_budget() / 4);
  std::vector<RecordLocation> records;
  std::set<RecordLocation> seen;
  for (const StreamKind kind :
       {StreamKind::kCriuFile, StreamKind::kGpuImage, StreamKind::kDeviceMemory}) {
    for (const Extent& extent : snapshot.chunks.extents) {
      if (snapshot.manifest.streams[extent.stream].kind != kind) continue;
      if (extent.record.bytes > room) break;
      if (extent.is_zero() || !seen.insert(extent.record).second) continue;
      room -= records.emplace_back(extent.record).bytes;
    }
  }
  snapshot.chunks.records->expect(std::move(records));
}

Placement check_before_building(const Context& context, Snapshot& snapshot,
                                const RestoreOptions& options) {
  auto unneeded = std::async(std::launch::async, [&] {
    // An arriving job is paused, and its snapshot may hold many chunks that have changed since.
    if (options.arrival.empty()) verify_unneeded_records(context.pipeline, snapshot);
  });
  const bool uses_cuda = !snapshot.manifest.host.driver.empty();
  context.journals.sweep(context.drafts);
  Blockers blockers = context.blockers();
  // Now, so that the driver starts up beside CRIU.
  if (uses_cuda) blockers.attempt([&] { context.gpus.load(); });
  Placement placement = check_restore(context, snapshot, options.site, options.gpus, blockers);
  if (!blockers.empty() && options.wait_for_gpu == Duration(0)) blockers.add(placement.shortages());
  blockers.throw_if_any();
  if (uses_cuda)
    reserve_gpu_room(context.gpus, placement.needs, {options.wait_for_gpu, context.cancellation()});
  unneeded.get();
  // Again, since a job may have been suspended meanwhile, to make room on the GPU.
  if (options.site.replaces_files)
    blockers.add(places_in_the_way(context, snapshot, placement.files));
  blockers.throw_if_any();
  return placement;
}

std::optional<KeptConnections> take_connections(const Context& context, const Manifest& manifest,
                                                const RestoreSite& site) {
  if (!manifest.has_kept_connections) return std::nullopt;
  auto connections = site.is_only_copy() ? KeptConnections::take(manifest.id) : std::nullopt;
  if (!connections) {
    context.blockers().add({0, "the job finds its TCP connections to the outside closed",
                            "They go to one restore without --clone or --netns, on the same host, "
                            "within the time that --keep-connections gave.",
                            ErrorId::kOuterConnections, Blocker::Weight::kWarns});
  }
  return connections;
}

// By the PIDs and thread IDs that the snapshot has.
std::vector<CudaProcess> cuda_processes_of(const Manifest& manifest, const std::string& name) {
  std::vector<CudaProcess> found;
  for (const ProcessInfo& process : manifest.processes) {
    if (process.driver_thread == 0) continue;
    const auto image = std::ranges::find_if(manifest.streams, [&](const StreamInfo& stream) {
      return stream.kind == StreamKind::kGpuImage && stream.pid == process.pid;
    });
    if (image == manifest.streams.end()) throw damage(name, "a process's GPU image is missing");
    found.push_back({{process.pid},
                     process.driver_thread,
                     process.gpu_memory,
                     static_cast<std::uint32_t>(image - manifest.streams.begin())});
  }
  return found;
}

// So that its parent hears of the same signal. A thread takes its own signals before those of its
// process, and so before the SIGSTOP from CRIU, which still serves if this one is ignored.
void repeat_stop_signal(pid_t pid, int signal) {
  if (signal == SIGTSTP || signal == SIGTTIN || signal == SIGTTOU) ::tgkill(pid, pid, signal);
}

// Gives the journal the IDs that we know the new processes by.
void note_processes(const Manifest& manifest, const PidMap& pids, Journal& journal) {
  for (const ProcessInfo& process : manifest.processes) {
    const auto status =
        pids.contains(process.pid) ? process_status(pids.at(process.pid)) : std::nullopt;
    if (!status || status->has_ended()) continue;
    journal.processes.push_back(status->id);
    if (!process.is_stopped) continue;
    journal.stopped.push_back(status->id);
    repeat_stop_signal(status->id.pid, process.stop_signal);
    log::note(
        fmt::format("process {} was stopped when it was saved, and stays so", status->id.pid));
  }
  for (CudaProcess& process : journal.cuda) {
    process.id = process_status(pids.at(process.id.pid)).value_or(ProcessStatus()).id;
    process.driver_thread = thread_by_inner_id(process.id.pid, process.driver_thread);
  }
}

// Whatever went wrong, the job is still whole in its snapshot.
[[noreturn]] void end_half_built_job(const Context& context, const Journal& journal,
                                     const Error& error) {
  end_job(context, journal);
  while (::waitpid(-1, nullptr, WNOHANG | __WALL) > 0) {
  }
  if (error.outcome() != Outcome::kDied && error.outcome() != Outcome::kPaused) throw Error(error);
  throw Error(Outcome::kUndone, error.what(), "The snapshot is unharmed: restore it again.",
              error.id());
}

}  // namespace

// A step that throws ends whatever exists of the job. If the worker dies, journal/states.h says
// what `recover` does.
FileChanges restore(const Context& context, const SnapshotRef& source,
                    const RestoreOptions& options) {
  const bool is_arriving = !options.arrival.empty();

  // 1. Look. There is no journal yet, and a death leaves nothing.
  context.monitor().begin_phase("preflight", "ckpt");
  context.criu.find_in_background();
  Snapshot snapshot = source.open(Trust::kMustBeOurs);
  const Manifest& manifest = snapshot.manifest;
  context.report.engine = manifest.engine;
  context.report.note_sizes(manifest);
  require_privileges(context, true);
  const std::optional<HostLock> identity_lock = lock_identity(manifest, options.site);
  const bool needs_all_our_room = barely_fits(snapshot);
  keep_pids_free(pids_of(manifest));
  start_reading_early(context, snapshot);
  const std::size_t read_ahead =
      keep_repeated_records(snapshot.chunks, manifest.streams, context.read_ahead_bytes());
  std::optional<HostLock> files_lock = lock_saved_files(manifest, context.cancellation());
  Placement placement = check_before_building(context, snapshot, options);

  // 2. Make the job's files, namespaces and logs. Each undoes itself unless the job runs.
  PlacedFiles files(context.pipeline, snapshot);
  const ContainerSite site = options.site.for_container(manifest);
  std::optional<PlacedLayer> layer;
  if (options.site.container) {
    layer.emplace(context.pipeline, snapshot, site);
  } else {
    files.place(placement.files, options.site.replaces_files);
  }
  files_lock.reset();
  ::prctl(PR_SET_CHILD_SUBREAPER, 1);
  placement.namespaces.shown = create_output_files(manifest, options.site.redirections);
  const Namespaces namespaces = Namespaces::create(placement.namespaces);
  const bool has_own_pids = namespaces.init() != 0 || manifest.is_container();
  Journal journal{.state = JobState::kBuilding,
                  .root = manifest.is_container() ? ::getpid()
                          : has_own_pids          ? namespaces.init()
                                                  : manifest.processes[0].pid,
                  .cuda = cuda_processes_of(manifest, source.address()),
                  .gpus = placement.gpus,
                  .id = manifest.id,
                  .source = source.directory().value_or(""),
                  .remote = source.directory() ? "" : source.address(),
                  .arrival = options.arrival};
  std::vector<pid_t> old_pids = {journal.root};
  for (const ProcessInfo& process : manifest.processes) {
    if (!has_own_pids) old_pids.push_back(process.pid);
  }
  const JobLock old_pids_lock(old_pids);
  std::optional<JobLock> new_pids_lock;
  if (namespaces.init() != 0 && !options.site.clone)
    log::note(fmt::format("the job's {} are taken, so it gets a PID namespace of its own",
                          placement.namespaces.own_terminals ? "terminals' numbers" : "PIDs"));
  for (const GpuMove& move : placement.gpus) log::detail(move.from + " becomes " + move.to);
  const Reattachment attachments(manifest, options.site.redirections, namespaces);
  PlacedSharedFiles shared_files(context.pipeline, namespaces);
  shared_files.place(snapshot);
  std::optional<KeptConnections> connections = take_connections(context, manifest, options.site);
  const ScopeExit put_back_connections([&] {
    if (connections) connections->put_back();
  });
  StandIns stand_ins = attachments.stand_ins();
  if (connections) connections->add_to(stand_ins);

  context.journals.write(journal);
  std::optional<StallWatch> watch;
  const std::uint64_t earlier_kills = out_of_memory_kills();
  try {
    // 3. kBuilding: CRIU builds the processes, stopped, while the GPU's state is read ahead.
    context.monitor().begin_phase("criu_restore", "criu");
    context.monitor().expect(manifest.raw_bytes());
    const auto engine = context.engines.for_snapshot(manifest, {journal.cuda, journal.gpus});
    engine->job().place_near(placement.inventory, context.pipeline);
    // The source of a migration is paused meanwhile.
    if (!manifest.is_container()) {
      prepare_for_restore(manifest, namespaces, is_arriving ? Duration(0) : kPortWaitMax,
                          context.cancellation());
    }
    watch.emplace(context.monitor(), context.cancellation(), options.timeout);
    const Path directory = context.journals.make_work_directory(journal);
    std::optional<ContainerBuild> container;
    if (manifest.is_container()) container.emplace(manifest, site, directory);
    CriuRestore::Subject subject{snapshot, container ? container->namespaces() : namespaces,
                                 stand_ins, read_ahead / 3};
    if (container) container->instruct(subject);
    auto criu = context.criu.start_restore(context.pipeline, directory, subject);
    // CRIU has started in our cgroup, and so the job will be there.
    if (needs_all_our_room) leave_memory_limit();
    journal.criu = criu->process();
    context.journals.write(journal);
    engine->prefetch(snapshot.chunks, manifest.streams, read_ahead / 3 * 2);
    PidMap pids;
    criu->run([&](const PidMap& built) {
      note_processes(manifest, pids = built, journal);
      const std::vector<pid_t> tree = Survey{journal.processes}.pids();
      if (has_own_pids) new_pids_lock.emplace(tree);
      if (!container) check_restored_files(manifest, tree, std::filesystem::canonical(directory));
      context.journals.write(journal);
    });
    criu.reset();
    if (container) container->finish(journal.top_process());
    attachments.finish(pids);
    finish_restore(manifest, namespaces, pids);
    context.report.generation = give_identity(journal.processes, manifest.id, options.identity);
    engine->job().processes = journal.cuda;

    // 4. kStopped, if `recover` could go on from here: it can read only a directory.
    if (source.directory() && !is_arriving) context.journals.advance(journal, JobState::kStopped);

    // 5. Fill the GPUs. The job runs once every chunk has passed its check, unless it is arriving.
    watch->extend(silence_of_gpus(manifest, options.wait_for_gpu));
    const auto before_running = [&] {
      if (connections) connections->hand_over();
      // Once the container runs, it could put links in the way of this.
      if (layer) layer->keep();
      layer.reset();
    };
    refill_gpus(context, *engine, journal, {options.wait_for_gpu, is_arriving, before_running, [&] {
                                              verify_gpu_state(context.pipeline, snapshot);
                                            }});
    watch.reset();
    if (options.site.pid_file)
      replace_text(*options.site.pid_file, fmt::format("{}\n", journal.top_process()), false, 0644);

    // 6. kArrived: a migrating job keeps its journal until its source decides.
    if (is_arriving) complete_arrival(context, journal);
  } catch (...) {
    Error error = current_error();
    if (watch && watch->has_struck()) error = timed_out(context, options.timeout);
    if (out_of_memory_kills() != earlier_kills && !context.cancellation().is_requested())
      error = blamed_on_memory(error);
    end_half_built_job(context, journal, error);
  }
  shared_files.keep();
  if (!is_arriving) context.journals.close(journal, context.drafts);
  context.report.pid = journal.top_process();
  return files.keep();
}

}  // namespace ckpt
