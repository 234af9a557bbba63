#include "tools/oci/pods/cluster_api.h"

#include <fmt/core.h>

#include "core/base/log.h"
#include "tools/oci/tenants.h"
#include "transport/s3/http.h"

namespace ckpt::cluster_api {
namespace {

Path credential(const char* name) { return node_settings_directory() / "api" / name; }

std::string text_of(const char* name) {
  return std::string(trimmed(read_text(credential(name)).value_or("")));
}

}  // namespace

bool is_set_up() { return !text_of("address").empty(); }

Error silence_on(const std::string& subject) {
  return {Outcome::kRefused, "the API server has not said " + subject,
          "Check that ckpt's own pod on this node is ready.", ErrorId::kPeerUnreachable};
}

Answer ask(const std::string& path, const nlohmann::json& body) {
  Answer answer;
  // Some paths come from a store. Without the slash, one could take the token to another host.
  if (!is_set_up() || !path.starts_with('/')) return answer;
  const std::string text = body.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
  log::if_fails(log::note, [&] {
    const s3::HttpReply reply =
        s3::Http(credential("ca.crt"))
            .send({.method = body.is_null() ? "GET" : "POST",
                   .url = text_of("address") + path,
                   .headers = {{"authorization", "Bearer " + text_of("token")},
                               {"content-type", "application/json"}},
                   .body = body.is_null() ? Bytes() : text_bytes(text),
                   .patience = std::chrono::seconds(5),
                   .avoids_proxy = true});
    if (reply.is_good()) answer.body = nlohmann::json::parse(reply.body);
    answer.status = reply.status;
    if (!answer.is_good() && !answer.is_gone())
      log::note(fmt::format("the API server has not served {}: {}", path, trimmed(reply.body)));
  });
  return answer;
}

std::string path_of(const std::string& version, const std::string& space, const std::string& kinds,
                    const std::string& name) {
  std::string path = version == "v1" ? "/api" : "/apis";
  std::vector<std::string_view> parts = split(version, "/");
  parts.insert(parts.end(), {"namespaces", space, kinds, name});
  for (const std::string_view part : parts) {
    if (!part.empty()) path += "/" + s3::percent_encoded(part);
  }
  return path;
}

nlohmann::json part_of(const nlohmann::json& json, const char* pointer) {
  const nlohmann::json::json_pointer place(pointer);
  return json.contains(place) ? json[place] : nlohmann::json();
}

}  // namespace ckpt::cluster_api
