#pragma once

#include "transport/s3/signature.h"

// What S3 and the sources of credentials answer. Each parser gives nothing for other text.
namespace ckpt::s3 {

struct Fault {
  std::string code;
  std::string message;
  std::string region;
};
std::optional<Fault> parse_fault(std::string_view xml);

struct Object {
  std::string key;
  std::uint64_t bytes = 0;
  std::int64_t modified = 0;  ///< In seconds since 1970.
};

struct Page {
  std::vector<Object> objects;
  std::vector<std::string> folders;  ///< Each with a slash at its end.
  std::string next;                  ///< Empty after the last page.
};
std::optional<Page> parse_page(std::string_view xml);

std::optional<std::string> parse_copied_etag(std::string_view xml);

/// From STS.
std::optional<AccessKey> parse_role_key(std::string_view xml);
/// From a container's or an instance's service, or a credential_process.
std::optional<AccessKey> parse_json_key(std::string_view json);

}  // namespace ckpt::s3
