#include "transport/s3/signature.h"

#include <fmt/chrono.h>
#include <fmt/format.h>
#include <openssl/hmac.h>

#include "core/encryption/cipher.h"

namespace ckpt::s3 {
namespace {

std::string hmac(const std::string& key, const std::string& text) {
  std::string digest(32, '\0');
  HMAC(EVP_sha256(), key.data(), static_cast<int>(key.size()),
       reinterpret_cast<const unsigned char*>(text.data()), text.size(),
       reinterpret_cast<unsigned char*>(digest.data()), nullptr);
  return digest;
}

}  // namespace

std::string query_text(const Query& query) {
  std::string text;
  for (const auto& [name, value] : query)
    text += fmt::format("{}{}={}", text.empty() ? "" : "&", name, percent_encoded(value));
  return text;
}

std::string path_text(std::string_view key) {
  std::string path;
  for (const std::string_view part : split(key, "/")) path += "/" + percent_encoded(part);
  return path;
}

void address_and_sign(HttpRequest& request, const Endpoint& target, const Query& query,
                      const Signing& signing) {
  const std::string moment = fmt::format("{:%Y%m%dT%H%M%SZ}", fmt::gmtime(signing.time));
  const std::string path = target.path.empty() ? "/" : target.path;
  const std::string parameters = query_text(query);
  request.url = fmt::format("{}://{}{}{}{}", target.scheme, target.host, path,
                            query.empty() ? "" : "?", parameters);
  Headers& headers = request.headers;
  headers["host"] = target.host;
  headers["x-amz-date"] = moment;
  headers["x-amz-content-sha256"] = signing.body_sha256;
  if (!signing.key.token.empty()) headers["x-amz-security-token"] = signing.key.token;

  std::string lines;
  std::string names;
  for (const auto& [name, value] : headers) {
    lines += fmt::format("{}:{}\n", name, value);
    names += (names.empty() ? "" : ";") + name;
  }
  const std::string canonical = fmt::format("{}\n{}\n{}\n{}\n{}\n{}", request.method, path,
                                            parameters, lines, names, signing.body_sha256);
  const std::array<std::string, 4> parts = {moment.substr(0, 8), signing.region, signing.service,
                                            "aws4_request"};
  const std::string scope = fmt::format("{}", fmt::join(parts, "/"));
  std::string key = "AWS4" + signing.key.secret;
  for (const std::string& part : parts) key = hmac(key, part);
  const std::string signature = hmac(key, fmt::format("AWS4-HMAC-SHA256\n{}\n{}\n{}", moment, scope,
                                                      sha256_of(text_bytes(canonical))));
  headers["authorization"] =
      fmt::format("AWS4-HMAC-SHA256 Credential={}/{}, SignedHeaders={}, Signature={:02x}",
                  signing.key.id, scope, names, fmt::join(text_bytes(signature), ""));
}

}  // namespace ckpt::s3
