#include "core/container/setup.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <future>

#include "core/container/gpu_hook.h"
#include "core/container/mounts.h"
#include "core/container/variables.h"

namespace ckpt {
namespace {

bool is_present(const Path& path) { return ::access(path.c_str(), F_OK) == 0; }

// A recursive bind also brings what the host has mounted below its source, and no runtime lists
// that. Any other path there could be a link of the container's making.
std::optional<Path> source_below_a_bind(const std::string& point, const ContainerSetup& setup) {
  const auto bind = std::find_if(setup.mounts.rbegin(), setup.mounts.rend(),
                                 [&](const auto& one) { return lies_within(point, one.first); });
  if (bind == setup.mounts.rend()) return std::nullopt;
  std::error_code gone;
  const Path below =
      std::filesystem::canonical(bind->second, gone) / Path(point).lexically_relative(bind->first);
  const bool is_mounted =
      std::ranges::count(mounts_of(::getpid()), below.native(), &Mount::point) > 0;
  return is_mounted ? std::optional(below) : std::nullopt;
}

template <typename Work>
void in_uts_namespace(const Path& path, Work work) {
  std::async(std::launch::async, [&] {
    if (::setns(open_file(path, O_RDONLY).get(), CLONE_NEWUTS) != 0 || work() != 0)
      throw os_error("keep the container's host name", errno);
  }).get();
}

UniqueFd open_directory(const UniqueFd& root, const Path& directory) {
  return open_within(root, directory, O_RDONLY | O_DIRECTORY);
}

// CRIU has brought back the original's /dev, with its GPUs and that host's numbers.
void renew_devices(pid_t pid, const ContainerSetup& setup,
                   const std::optional<std::vector<DeviceNode>>& nodes_of_hook) {
  if (setup.mounts.contains("/dev")) return;  // those are the host's own nodes
  const UniqueFd root = open_file(proc_path(pid, "root"), O_PATH | O_DIRECTORY);
  std::vector<DeviceNode> devices = setup.spec->devices;
  if (nodes_of_hook) std::ranges::copy(*nodes_of_hook, std::back_inserter(devices));
  // From another mount namespace, unlinking a mount point succeeds, and takes the mount away. That
  // is right only for what the hook had bound for the original.
  const auto is_bound = [&, mounts = mounts_of(pid)](const Path& path) {
    return std::ranges::count(mounts, path.native(), &Mount::point) > 0 &&
           (!nodes_of_hook || setup.mounts.contains(path));
  };
  const UniqueFd dev = open_directory(root, "/dev");
  for (const std::string& name : list_directory(path_through(dev.get()))) {
    if (name.starts_with("nvidia") && !is_bound("/dev/" + name))
      ::unlinkat(dev.get(), name.c_str(), 0);
  }
  for (const DeviceNode& device : devices) {
    const Path directory = device.path.parent_path();
    ::mkdirat(open_directory(root, directory.parent_path()).get(), directory.filename().c_str(),
              0755);
    const UniqueFd parent = open_directory(root, directory);
    const Path name = device.path.filename();
    if (is_bound(device.path)) continue;
    ::unlinkat(parent.get(), name.c_str(), 0);
    if (::mknodat(parent.get(), name.c_str(), device.mode, device.number) != 0 ||
        ::fchownat(parent.get(), name.c_str(), device.owner, device.group, AT_SYMLINK_NOFOLLOW) !=
            0 ||
        ::fchmodat(parent.get(), name.c_str(), device.mode & 0777U, 0) != 0)
      throw os_error("give the container " + device.path.string(), errno);
  }
}

int oom_score_of(pid_t pid) {
  return std::stoi(read_text(proc_path(pid, "oom_score_adj")).value_or("0"));
}

// CRIU has given each process its old score, or ours if that was 0. One that had asked to be killed
// before the rest keeps that wish. Without a score in the spec, a container has its runtime's.
void renew_oom_scores(pid_t first, std::optional<int> wanted) {
  const int score = wanted.value_or(oom_score_of(::getpid()));
  const int former = oom_score_of(first);
  for (const pid_t pid : process_tree(first)) {
    if (status_or_blank(pid).has_ended()) continue;
    const int own = oom_score_of(pid);
    write_all(open_file(proc_path(pid, "oom_score_adj"), O_WRONLY).get(),
              text_bytes(std::to_string(own > former ? std::max(own, score) : score)),
              "the container's oom_score_adj");
  }
}

}  // namespace

ContainerSetup ContainerSetup::as_saved(const ContainerInfo& container,
                                        const std::optional<Path>& network) {
  ContainerSetup setup{container.root};
  for (const KeyValue& mount : container.mounts) setup.mounts[mount.key] = mount.value;
  if (network) setup.namespaces["net"] = *network;
  return setup;
}

std::optional<Path> ContainerSetup::source_for(const KeyValue& mount) const {
  const auto& [point, source] = mount;
  const auto given = mounts.find(point);
  if (given != mounts.end() && is_present(given->second)) return given->second;
  if (lies_within(point, "/sys/fs/cgroup")) return Path();
  if (source == "/dev/null") return source;  // it masks a file
  if (auto below = source_below_a_bind(point, *this)) return below;
  // No runtime knows of what a hook has mounted. Only the driver's own files come from the host
  // unasked, so that a snapshot gives no access that the new container would lack.
  if (!is_of_gpu_driver(point)) return std::nullopt;
  if (lies_within(point, "/proc")) return is_present(point) ? point : "";
  if (is_hosts_gpu_driver(source) && is_present(source)) return source;
  return point.starts_with("/dev/") ? std::optional<Path>("/dev/null") : std::nullopt;
}

std::vector<std::string> ContainerSetup::options_for_criu() const {
  std::vector<std::string> options;
  // With the original's SELinux categories, it could open that pod's files and not its own.
  if (spec && !spec->process_label.empty())
    options.push_back("--lsm-profile=selinux:" + spec->process_label);
  if (spec && !spec->mount_label.empty())
    options.push_back("--lsm-mount-context=" + spec->mount_label);
  // CRIU takes the last of each.
  options.insert(options.end(), criu_options.begin(), criu_options.end());
  return options;
}

void check_container_setup(const ContainerInfo& container, const ContainerSetup& setup,
                           Blockers& blockers) {
  constexpr const char* kUseRuntime =
      "Start a container like the original, with the annotation ckpt/restore-from.";
  if (setup.demands_same_terms && (!setup.spec || container.terms.empty())) {
    blockers.add({0, "the snapshot does not say what its container was allowed to do",
                  "Use one of a pod, or of a container whose config.json lies beside its root.",
                  ErrorId::kContainerMismatch});
  } else if (setup.demands_same_terms) {
    for (const KeyValue& term : setup.spec->terms) {
      const auto saved = std::ranges::find(container.terms, term.key, &KeyValue::key);
      if (saved == container.terms.end() || *saved == term) continue;  // older snapshots have fewer
      blockers.add({0, fmt::format("the snapshot is of a container with another {}", term.key),
                    "Give this one the same, or take a snapshot of one like it.",
                    ErrorId::kContainerMismatch});
    }
    check_variables(container.terms, *setup.spec, blockers);
  }
  if (list_directory(setup.root).empty()) {
    blockers.add({0, fmt::format("the container's root {} is gone", setup.root.string()),
                  kUseRuntime, ErrorId::kFileMissing});
  }
  for (const KeyValue& mount : container.mounts) {
    if (setup.source_for(mount)) continue;
    blockers.add(
        {0, fmt::format("the container had a mount at {}, and there is none for it now", mount.key),
         is_of_gpu_driver(mount.key) ? "Restore on a host with the same driver." : kUseRuntime,
         ErrorId::kContainerMismatch});
  }
}

ContainerBuild::ContainerBuild(const Manifest& manifest, const ContainerSetup& setup,
                               const Path& directory)
    : manifest_(manifest),
      setup_(setup),
      empty_directory_(directory / "empty"),
      namespaces_(Namespaces::with_mount_point(setup.root)),
      null_(open_file("/dev/null", O_RDWR)),
      host_name_(setup.spec ? setup.spec->host_name : "") {
  make_private_directory(empty_directory_);
  if (manifest.container.has_own_network)
    network_ = setup.network() ? open_file(*setup.network(), O_RDONLY) : make_network();
  if (!setup.namespaces.contains("uts")) return;
  utsname names{};
  in_uts_namespace(setup.namespaces.at("uts"), [&] { return ::uname(&names); });
  host_name_ = names.nodename;
}

void ContainerBuild::instruct(CriuRestore::Subject& subject) {
  std::vector<std::string>& options = subject.container_options = setup_.options_for_criu();
  options.insert(options.end(), {"--root", setup_.root, "--evasive-devices", "--empty-ns", "net"});
  for (const KeyValue& mount : manifest_.container.mounts) {
    const Path source = setup_.source_for(mount).value_or("");
    options.push_back(fmt::format("--external=mnt[{}]:{}", mount.key,
                                  (source.empty() ? empty_directory_ : source).string()));
  }
  for (const auto& [kind, path] : setup_.namespaces) {
    if (kind != "net") options.push_back(fmt::format("--join-ns={}:{}", kind, path.string()));
  }
  if (network_) subject.stand_ins.by_name[kContainerNetwork] = network_.get();
  if (network_) subject.network = path_through(network_.get());
  for (const Attachment& attachment : manifest_.attachments) {
    if (attachment.id.starts_with("file["))
      subject.stand_ins.by_descriptor.push_back({attachment.pid, attachment.fd, null_.get()});
  }
  subject.on_namespaces = setup_.on_namespaces;
  if (!setup_.on_namespaces || !setup_.spec || !setup_.spec->has_gpu_hook) return;
  // A runtime works in the container's bundle.
  const Path root = std::filesystem::canonical(setup_.spec->root);
  subject.on_namespaces = [this, root](pid_t pid) {
    nodes_of_hook_ = run_with_gpu_hook(pid, root, [&] { setup_.on_namespaces(pid); });
  };
}

void ContainerBuild::finish(pid_t pid) const {
  // CRIU leaves a container in the host's namespace if its original was there.
  for (const auto& [kind, path] : setup_.namespaces) {
    if (std::filesystem::equivalent(path, proc_path(pid, "ns/" + kind))) continue;
    throw Error(Outcome::kUndone,
                fmt::format("the snapshot is of a container in the host's {} namespace", kind),
                "Give this one the same, or take a snapshot of one like it.",
                ErrorId::kContainerMismatch);
  }
  if (!host_name_.empty() && !share_namespace(pid, ::getpid(), "uts")) {
    in_uts_namespace(proc_path(pid, "ns/uts"),
                     [this] { return ::sethostname(host_name_.data(), host_name_.size()); });
  }
  // Their empty directory is about to be deleted, and CRIU could not bring such a mount back.
  for (const KeyValue& mount : manifest_.container.mounts) {
    if (setup_.source_for(mount) != Path()) continue;
    Namespaces::of(pid).run([&] { ::umount2(mount.key.c_str(), MNT_DETACH | UMOUNT_NOFOLLOW); });
  }
  if (!setup_.spec) return;
  renew_devices(pid, setup_, nodes_of_hook_);
  renew_oom_scores(pid, setup_.spec->oom_score);
}

}  // namespace ckpt
