#pragma once

#include "core/container/spec.h"
#include "tools/oci/pods/cluster_api.h"
#include "tools/service/request.h"
#include "tools/service/result.h"

namespace ckpt {

/// One container of a pod, as its bundle and the API server show it.
class Pod {
 public:
  /// Nothing unless the bundle has a spec.
  static std::optional<Pod> in_bundle(const Path& bundle, const std::string& container_id);

  const Path& bundle() const { return bundle_; }
  const ContainerSpec& spec() const { return spec_; }
  std::string space() const { return spec_.annotation(ContainerSpec::kNamespace); }
  const std::string& container_id() const { return container_id_; }
  std::string container_name() const { return fact("container-name"); }
  bool is_sandbox() const { return fact("container-type") == "sandbox"; }
  /// The annotation ckpt/NAME, trimmed.
  std::string wish(const std::string& name) const;
  /// The same, if it is one of `choices`. The first is the default.
  std::string choice(const std::string& name, const std::array<const char*, 2>& choices) const;

  /// Reads the pod from the API server, and tries for `patience`. False if it has gone, or there
  /// was no answer. The rest of this group answers from the last reading.
  bool look_up(Duration patience = Duration(0));
  bool is_known() const { return !object_.empty(); }
  std::string label(const std::string& name) const;
  /// Of its node. Empty until the kubelet has first reported on the pod.
  std::string host_address() const;
  /// Its number in a StatefulSet or an indexed Job, or else empty.
  std::string index() const;
  /// The API's path for its controller, or else empty.
  std::string owner() const;
  /// Asks whether it belongs to a Job that replaces a terminating pod, however that then ends.
  bool is_replaced_anyway() const;
  enum class Role { kNone, kMain, kInit, kDebug };
  Role role_of(const std::string& container) const;
  bool is_ready() const;
  std::optional<int> exit_status() const;

  /// Notes in the bundle's spec which variables differ from pod to pod by design. Those that the
  /// spec has gained since this was made count too: they are the node's.
  void mark_own_variables();

  // Each of these makes an Event, and writes it to the log too.
  void inform(const char* reason, const std::string& message) const;
  void warn(const char* reason, const std::string& message) const;
  /// Of a save or a restore that has succeeded, or of a save that has failed.
  void report(const service::Verb& verb, const service::Result& result) const;

 private:
  Pod(Path bundle, std::string container_id, ContainerSpec spec)
      : bundle_(std::move(bundle)),
        container_id_(std::move(container_id)),
        spec_(std::move(spec)) {}

  std::string fact(const char* name) const;
  void post(const char* type, const char* reason, const std::string& message) const;

  Path bundle_;
  std::string container_id_;
  ContainerSpec spec_;
  nlohmann::json object_ = nlohmann::json::object();
};

/// All its causes and their remedies.
std::string in_one_line(const Error& error);

}  // namespace ckpt
