#pragma once

#include <nlohmann/json.hpp>

#include "core/base/error.h"
#include "core/base/file.h"
#include "core/base/units.h"

// Kubernetes' API server, with the credentials that the DaemonSet keeps on the node.
namespace ckpt::cluster_api {

struct Answer {
  long status = 0;  ///< Of HTTP, or 0 if there was none.
  nlohmann::json body = nlohmann::json::object();

  bool is_good() const { return status / 100 == 2; }
  bool is_gone() const { return status == 404; }
};

/// How long a pod's start may wait for an answer. The DaemonSet's token is void while its pod is
/// being replaced, and after a reboot.
inline constexpr Duration kPatience = std::chrono::seconds(30);

bool is_set_up();
/// For a pod that cannot start without knowing `subject`.
Error silence_on(const std::string& subject);

/// Makes one try, of a few seconds at most, and logs a failure. With a `body`, it is a POST.
Answer ask(const std::string& path, const nlohmann::json& body = nullptr);

/// `version` is as an object's apiVersion.
std::string path_of(const std::string& version, const std::string& space, const std::string& kinds,
                    const std::string& name = "");

/// What `json` has at `pointer`, or null.
nlohmann::json part_of(const nlohmann::json& json, const char* pointer);

}  // namespace ckpt::cluster_api
