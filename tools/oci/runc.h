#pragma once

#include <array>
#include <span>

#include "core/job/group/memo.h"
#include "core/os/procfs.h"
#include "tools/service/result.h"

namespace ckpt {

/// A container's standard streams, which containerd gives to the runtime as its own. While this
/// lives, what this process says goes to a file instead, and so not into the pod's log.
class ContainerStreams {
 public:
  explicit ContainerStreams(const Path& log);
  ContainerStreams(const ContainerStreams&) = delete;
  ContainerStreams& operator=(const ContainerStreams&) = delete;
  ~ContainerStreams();

  int operator[](int stream) const { return kept_.at(stream).get(); }
  /// For a process that outlasts its call: containerd waits until nobody has them open.
  void give_up() { kept_ = {}; }

 private:
  std::array<UniqueFd, 3> kept_;
};

/// The command line that containerd has for runc: its own options, a verb, and the verb's.
class RuncCall {
 public:
  using Words = std::vector<std::string>;

  explicit RuncCall(std::span<char*> words);

  std::string verb() const { return verb_at_ < all_.size() ? all_[verb_at_] : ""; }
  std::string option(const std::string& name) const;
  /// The ID.
  const std::string& container() const;
  /// Of `kill`.
  const std::string& signal() const { return all_.back(); }

  /// Lets runc take this process over.
  [[noreturn]] void pass_on() const;

  struct State {
    std::string status;  ///< Empty if runc does not know the container.
    ProcessId process;
    Path bundle;
  };
  State state() const;
  /// Another verb for the same container. Throws if it fails.
  void order(const Words& verb) const;

  // For a call of `create`:
  Path bundle() const { return bundle_; }
  /// By way of NVIDIA's runtime, if the node has that and amend_spec() has not been called.
  void create(const ContainerStreams& streams) const;
  /// Lets NVIDIA's runtime add the GPUs to the spec, if the node has that. It does so only at
  /// `create`, so this makes a container and deletes it unstarted.
  void amend_spec();
  /// In its place. `members` are as in RestoreJob, and there is a `seat` if the job has other
  /// nodes. After a failure, there is no container.
  service::Result restore(const ContainerStreams& streams, const std::string& location,
                          const std::vector<std::uint64_t>& members = {},
                          const std::optional<Seat>& seat = std::nullopt) const;

 private:
  Words as_given() const;
  Words before_verb() const;
  Words with(const Words& verb) const;
  bool run(const Words& command, std::map<int, int> descriptors) const;
  Error failure() const;

  Words all_;
  std::size_t verb_at_ = 1;
  Path bundle_;
  std::string gpu_runtime_;
};

}  // namespace ckpt
