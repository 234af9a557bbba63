#pragma once

#include "transport/s3/http.h"

// AWS Signature Version 4.
namespace ckpt::s3 {

struct AccessKey {
  std::string id;
  std::string secret;
  std::string token;
  std::optional<std::int64_t> expires;  ///< In seconds since 1970.
};

struct Endpoint {
  std::string scheme;
  std::string host;  ///< With its port.
  std::string path;  ///< Empty, or with a slash at its start and none at its end.

  std::string url() const { return scheme + "://" + host + path; }
};

using Query = std::map<std::string, std::string>;

/// Encoded and in order, as a signature needs it. It also serves as a form's body.
std::string query_text(const Query& query);
/// With each part encoded.
std::string path_text(std::string_view key);

struct Signing {
  AccessKey key;
  std::string region;
  std::string service;
  std::string body_sha256;  ///< Or "UNSIGNED-PAYLOAD".
  std::int64_t time = 0;
};

/// Gives `request` its URL, and signs that and all of its headers. The path must be encoded.
void address_and_sign(HttpRequest& request, const Endpoint& target, const Query& query,
                      const Signing& signing);

}  // namespace ckpt::s3
