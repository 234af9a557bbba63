#include "tools/oci/criu_stand_in.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <csignal>

#include "core/base/log.h"
#include "core/container/mounts.h"
#include "core/encryption/binding.h"
#include "core/format/json_fields.h"
#include "core/os/cgroups.h"
#include "core/os/unix_socket.h"
#include "tools/ckpt/option_values.h"
#include "tools/oci/cgroups.h"
#include "tools/oci/criu_rpc.h"
#include "tools/oci/gpus.h"
#include "tools/oci/tenants.h"
#include "tools/service/service.h"

namespace ckpt {
namespace {

constexpr const char* kManifest = "manifest.json";
// CRIU writes it last. podman looks for it, so ckpt leaves an empty one.
constexpr const char* kInventory = "inventory.img";
// A snapshot is made in a directory of its own, and the runtime's has other files.
constexpr const char* kDraft = kEngineDraftName;

class Caller {
 public:
  explicit Caller(int socket) : socket_(socket) {}

  /// With MSG_PEEK, the real CRIU can still read it.
  std::optional<CriuRequest> receive(int flags) const {
    const ssize_t size = ::recv(socket_, nullptr, 0, MSG_PEEK | MSG_TRUNC);
    std::string packet(std::max<ssize_t>(size, 0), '\0');
    if (size <= 0 || ::recv(socket_, packet.data(), packet.size(), flags) != size) return {};
    return CriuRequest::parse(packet);
  }

  void send(const std::string& packet) const {
    ::send(socket_, packet.data(), packet.size(), MSG_NOSIGNAL);
  }

  void notify(const std::string& step, pid_t pid) const {
    send(criu_notice(step, pid));
    if (receive(0).value_or(CriuRequest()).is_notice_accepted) return;
    throw Error(Outcome::kUndone, "the container's runtime failed at " + step,
                "See its message, and those of its hooks.", ErrorId::kHookFailed);
  }

  /// Gives this process a SIGTERM if the caller goes, or says anything.
  void terminate_us_at_hangup() const {
    ::fcntl(socket_, F_SETOWN, ::getpid());
    ::fcntl(socket_, F_SETSIG, SIGTERM);
    ::fcntl(socket_, F_SETFL, ::fcntl(socket_, F_GETFL) | O_ASYNC);
    if (pollfd state{socket_, 0, 0}; ::poll(&state, 1, 0) > 0) ::kill(::getpid(), SIGTERM);
  }

  pid_t pid() const { return option_of<ucred>(socket_, SO_PEERCRED).pid; }

  /// Empty if the caller has no such descriptor.
  Path path_of(int fd) const { return link_target(proc_path(pid(), fmt::format("fd/{}", fd))); }

 private:
  const int socket_;
};

bool has_terminal(pid_t pid) {
  return std::ranges::any_of(open_files_of(pid), [](const OpenFile& file) {
    return file.fd <= STDERR_FILENO && file.target.starts_with("/dev/pts/");
  });
}

// A runtime works in the container's bundle. Images from elsewhere may be a user's own making.
bool is_wrappers(const Path& images) {
  return is_same_file(images, PodRestore::kDirectory) &&
         stat_of(images / PodRestore::kLocation).st_mode != 0;
}

// Empty if the images are the real CRIU's.
std::string snapshot_for_restore(const Path& images) {
  if (is_wrappers(images)) return read_text(images / PodRestore::kLocation).value_or("");
  if (!read_text(images / kInventory).value_or("").empty()) return "";
  for (const Path& directory : {images, images / kDraft}) {
    if (::access((directory / kManifest).c_str(), F_OK) == 0) return directory;
  }
  return "";
}

// Container engines take only a flat directory. At each step one of the two is a whole snapshot.
void move_draft_up(const Path& images) {
  const Path draft = images / kDraft;
  for (const std::string& name : list_directory(draft)) {
    if (name != kManifest) std::filesystem::create_hard_link(draft / name, images / name);
  }
  sync_directory(images);
  std::filesystem::rename(draft / kManifest, images / kManifest);
  sync_directory(images);
  remove_tree(draft);
}

// What an earlier checkpoint has left would be taken for this one, or be packed with it.
void remove_snapshot_files(const Path& images, const Path& except_those_in) {
  const std::vector<std::string> kept = list_directory(except_those_in);
  for (const std::string& name : list_directory(images)) {
    if ((name == kManifest || name.ends_with(".pack") || name.ends_with(".index")) &&
        (name == kManifest || std::ranges::count(kept, name) == 0))
      ::unlink((images / name).c_str());
  }
}

// CDI gives a container its GPUs' nodes, and NVIDIA's older hook goes by a variable.
VisibleGpus gpus_of(const ContainerSpec& spec) {
  std::vector<std::string> gpus;
  for (const NodeGpu& gpu : node_gpus(spec)) {
    if (gpu.is_in_spec) gpus.push_back(gpu.uuid);
  }
  if (!gpus.empty()) return gpus;
  const auto named = std::ranges::find(spec.environment, "NVIDIA_VISIBLE_DEVICES", &KeyValue::key);
  if (named == spec.environment.end() || named->value == "all" || named->value == "void") return {};
  return parse_visible_gpus(named->value.c_str());
}

void take_annotations(const ContainerSpec& spec, RestoreOptions& options, Tuning& tuning) {
  const std::string allowed = spec.annotation("ckpt/allow");
  for (const std::string_view word : split(allowed, ", \n")) {
    const std::optional<ErrorId> id = parse_error_id(word);
    // The other differences are not for a pod's author to accept.
    if (id != ErrorId::kFileChanged && id != ErrorId::kFileUnverified) {
      throw Error(Outcome::kUsage, fmt::format("ckpt/allow has \"{}\"", word),
                  "Give file-changed, file-unverified or both.");
    }
    tuning.allowed.push_back(*id);
  }
  const std::string name = spec.annotation("ckpt/signal");
  const std::optional<Signal> signal = name.empty() ? Signal() : parse_signal(name);
  if (!signal) {
    throw Error(Outcome::kUsage,
                fmt::format("ckpt/signal is \"{}\", which a job cannot handle", name),
                "Give one such as USR1.");
  }
  options.identity.signal = *signal;
}

// Returns those that the container is to be in. runc has put us there. crun has not, and names one
// path, which it has made only in the hierarchies that are mounted.
std::vector<Cgroup> aim_at_cgroups(CriuRequest& request) {
  std::vector<Cgroup> cgroups = Cgroup::all_of(::getpid());
  if (request.cgroup_roots.size() > 1 || !request.cgroup_roots.contains("")) return cgroups;
  for (Cgroup& cgroup : cgroups) {
    if (cgroup.top.empty() && !cgroup.controllers.empty()) {
      request.setup.criu_options.push_back(
          fmt::format("--cgroup-root={}:{}", cgroup.controllers, cgroup.path));
    } else {
      cgroup = beside(cgroup, request.cgroup_roots.at(""));
    }
  }
  return cgroups;
}

void take_wrappers_orders(const Path& images, service::RestoreJob& verb) {
  for (const std::string& line : lines_of(images / PodRestore::kMembers))
    verb.members.push_back(std::stoull(line));
  const std::vector<std::string> holder = lines_of(images / PodRestore::kErrors, " ");
  const UniqueFd errors = copy_descriptor(std::stoi(holder.at(0)), std::stoi(holder.at(1)));
  if (::dup2(errors.get(), STDERR_FILENO) < 0) throw os_error("take the container's log", errno);
}

// `socket` gets this process's copy of the seat's.
SiteChoice site_for(const ContainerSetup& setup, const Path& images, UniqueFd& socket) {
  const auto text = is_wrappers(images) ? read_text(images / PodRestore::kSeat) : std::nullopt;
  if (!text) return setup;
  auto seat = parse_as<Seat>(*text);
  socket =
      copy_descriptor(std::stoi(lines_of(images / PodRestore::kErrors, " ").at(0)), seat.socket);
  seat.socket = socket.get();
  return SeatedContainer{setup, seat, std::filesystem::current_path()};
}

void leave_for_wrapper(const Path& images, const service::Result& result) {
  // If this fails, the runtime gets the reply all the same.
  log::if_fails(log::detail,
                [&] { replace_text(images / PodRestore::kResult, service::pack(result)); });
}

// Even a `result` with an error tells which snapshots are damaged.
void run_or_throw(service::Request request, service::Result& result) {
  request.apply_environment();
  result = service::run(request);
  if (result.error) throw Error(*result.error);
}

void dump(const CriuRequest& request, const Path& images) {
  service::SaveJob save{{.pid = request.pid,
                         .stop = !request.leaves_running,
                         .skips_trial = setting("CKPT_NO_TRIAL") == "1"},
                        {},
                        {.directory = images / kDraft}};
  save.replace = true;
  {
    const Thaw thaw(request.freezer);
    // The container engine takes the files once it is paused again, and they have moved on by then.
    save.capture.takes_layer = thaw.was_frozen();
    service::Result result;
    run_or_throw({save}, result);
  }
  try {
    replace_text(images / kInventory, "");
    remove_snapshot_files(images, images / kDraft);
    move_draft_up(images);
  } catch (const std::exception&) {
    // The container has ended, and a restore finds the draft where it is.
    if (request.leaves_running || snapshot_for_restore(images) != images / kDraft) throw;
  }
}

pid_t restore(const Caller& caller, CriuRequest request, const Path& images,
              service::Result& result) {
  service::RestoreJob verb;
  verb.from = parse_location(snapshot_for_restore(images)).value();
  service::Settings settings;
  ContainerSetup& setup = request.setup;
  setup.root = std::filesystem::canonical(setup.root);
  // A runtime works in the container's bundle.
  setup.spec = ContainerSpec::in_bundle(".");
  setup.demands_same_terms = is_wrappers(images);
  if (is_wrappers(images)) take_wrappers_orders(images, verb);
  if (request.network_fd >= 0) setup.namespaces["net"] = path_through(request.network_fd);
  if (setup.spec) {
    settings.visible_gpus = gpus_of(*setup.spec);
    take_annotations(*setup.spec, verb, settings);
  }
  // runc has put us in the container's cgroups, whose limits on memory and devices are not meant
  // for ckpt. CRIU moves the job there.
  const bool leaves_them = std::ranges::count(setup.criu_options, "--manage-cgroups=ignore") == 0 &&
                           !request.cgroup_roots.empty();
  const std::vector<Cgroup> containers =
      leaves_them ? aim_at_cgroups(request) : Cgroup::all_of(::getpid());
  // runc offers its own cgroups as those that the container sees, and programs size themselves by
  // them.
  for (const Cgroup& cgroup : containers) {
    if (!cgroup.directory.empty() && setup.mounts.contains(cgroup.top))
      setup.mounts[cgroup.top] = cgroup.directory;
  }
  if (request.wants_notices) {
    setup.on_namespaces = [&](pid_t pid) {
      // NVIDIA's hook changes the device rules of that process's cgroup, which is still the
      // engine's.
      if (setup.spec && setup.spec->has_gpu_hook) move_to_cgroups(containers, pid);
      caller.notify("setup-namespaces", pid);
    };
  }
  UniqueFd seats_socket;
  verb.site = site_for(setup, images, seats_socket);
  std::optional<Placeholder> placeholder;
  if (leaves_them) {
    placeholder.emplace();
    move_to_cgroups(Cgroup::all_of(caller.pid()), ::getpid());
  }
  run_or_throw({verb, settings}, result);
  const pid_t pid = result.report.pid.value();
  if (is_wrappers(images)) leave_for_wrapper(images, result);
  placeholder.reset();
  try {
    for (const Cgroup& found : Cgroup::all_of(pid)) {
      const auto meant = std::ranges::find(containers, found.controllers, &Cgroup::controllers);
      if (meant == containers.end() || meant->contains(found)) continue;
      throw Error(Outcome::kUndone,
                  fmt::format("CRIU has put the container into the cgroup {}", found.path),
                  "Restore it on a host whose cgroups are set up as the original's were.",
                  ErrorId::kCriuFailed);
    }
    if (request.wants_notices) caller.notify("post-restore", pid);
  } catch (const Error&) {
    ::kill(pid, SIGKILL);  // the runtime does not know of it, and its snapshot stays
    throw;
  }
  return pid;
}

// Returns the exit status.
int answer(const Caller& caller, const CriuRequest& request, const Path& images,
           const std::string& problem, pid_t pid, Clock::duration took = {}) {
  const Path work = request.work_fd >= 0 ? caller.path_of(request.work_fd) : images;
  // If this fails, the reply still has the outcome.
  log::if_fails(log::detail, [&] {
    // Runtimes quote the lines that start so.
    if (!request.log_name.empty())
      replace_text(work / Path(request.log_name).filename(),
                   problem.empty() ? "" : "Error (ckpt): " + problem + "\n");
    if (problem.empty())
      replace_text(
          work / (request.type == CriuRequest::Type::kDump ? "stats-dump" : "stats-restore"),
          criu_statistics(request.type, took));
  });
  caller.send(criu_reply(request.type, problem, pid));
  return problem.empty() ? 0 : 1;
}

std::string report_of(const Error& error) {
  std::string report;
  for (const Blocker& cause : error.causes()) {
    report += fmt::format("{}ckpt: error: {}\n      {}", report.empty() ? "" : "\n",
                          printable(cause.message), printable(cause.remedy));
  }
  return report;
}

// Why a checkpoint must not be made although ckpt or CRIU could make it; empty if it may.
std::string objection_to_dump(const CriuRequest& request, bool is_ours) {
  try {
    // Pods of every RuntimeClass come here, and not only those that the wrapper runs.
    const auto spec = ContainerSpec::beside_root(request.setup.root);
    if (spec && !spec->annotation("io.kubernetes.cri.sandbox-id").empty() &&
        Tenant::of(spec->annotation(ContainerSpec::kNamespace)).has_key()) {
      throw Error(Outcome::kRefused,
                  "the pod's namespace has a key, and containerd would add the container's files "
                  "and variables to the checkpoint in the clear",
                  "Use `kubectl ckpt save`, which encrypts all of a snapshot.");
    }
    if (!is_ours && std::getenv("CKPT_ENCRYPT_KEY") != nullptr) {
      throw Error(Outcome::kRefused,
                  "only CRIU itself could make this checkpoint, and it would not be encrypted",
                  "Leave out the terminal or the option that needs it, or unset CKPT_ENCRYPT_KEY.");
    }
    return "";
  } catch (...) {
    return report_of(current_error());
  }
}

int serve(const Caller& caller, const CriuRequest& request, const Path& images) {
  log::set_level(log::Level::kQuiet);
  ::unsetenv("CUDA_VISIBLE_DEVICES");
  const Clock::time_point start = Clock::now();
  std::string problem;
  pid_t pid = 0;
  service::Result result;
  try {
    if (request.type == CriuRequest::Type::kDump) {
      // Whoever finds the runtime dead takes the checkpoint for a failure, so the job must run on.
      caller.terminate_us_at_hangup();
      dump(request, images);
    } else {
      pid = restore(caller, request, images, result);
    }
  } catch (...) {
    result.error = current_error();
    if (is_wrappers(images)) leave_for_wrapper(images, result);
    problem = report_of(current_error());
  }
  return answer(caller, request, images, problem, pid, Clock::now() - start);
}

}  // namespace

int run_as_criu(std::span<char*> words) {
  if (words.size() == 3 && words[1] == std::string_view("swrk")) {
    const int socket = static_cast<int>(leading_number(words[2]).value_or(0));
    const Caller caller(socket);
    const CriuRequest request = caller.receive(MSG_PEEK).value_or(CriuRequest());
    const Path images = caller.path_of(request.images_fd);
    const bool is_dump = request.type == CriuRequest::Type::kDump && !images.empty();
    const bool is_ours =
        is_dump
            ? !request.needs_criu && is_container(request.pid) && !has_terminal(request.pid)
            : request.type == CriuRequest::Type::kRestore && !snapshot_for_restore(images).empty();
    const std::string objection = is_dump ? objection_to_dump(request, is_ours) : "";
    if (is_ours || !objection.empty()) {
      caller.receive(0);
      return objection.empty() ? serve(caller, request, images)
                               : answer(caller, request, images, objection, 0);
    }
  }
  const std::string chosen = setting("CKPT_CRIU");
  std::string program = chosen.empty() ? usual_criu().string() : chosen;
  words[0] = program.data();
  ::execvp(words[0], words.data());
  throw os_error("run " + program, errno);
}

}  // namespace ckpt
