#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>

#include "core/base/error.h"
#include "core/base/file.h"
#include "core/base/units.h"

namespace ckpt::s3 {

/// By lower-case name.
using Headers = std::map<std::string, std::string>;

struct HttpRequest {
  std::string method = "GET";
  std::string url;
  Headers headers;
  Bytes body;
  MutableBytes into;  ///< If not empty, it takes the body of a good answer.
  Duration patience = std::chrono::seconds(10);  ///< With a transfer that hardly moves.
  bool avoids_proxy = false;
  std::function<bool()> is_unwanted;
};

struct HttpReply {
  long status = 0;  ///< 0 if no whole answer came, for the reason in `body`.
  Headers headers;
  std::string body;
  std::size_t received = 0;    ///< Of `into`.
  Clock::time_point moved_at;  ///< When the transfer last made progress.

  bool is_good() const { return status / 100 == 2; }
  std::string header(const std::string& name) const {
    const auto found = headers.find(name);
    return found != headers.end() ? found->second : "";
  }
};

/// HTTP by libcurl, which is loaded only now. It keeps connections open, follows no redirection,
/// and any thread may use it.
class Http {
 public:
  /// With an empty `authorities`, it trusts the host's.
  explicit Http(Path authorities);

  /// Throws only where trying again cannot help, as with a certificate that is not trusted.
  HttpReply send(const HttpRequest& request);

 private:
  struct Handle {
    /// Keeps the connection, and lets us choose how often to look at a transfer.
    std::unique_ptr<void, void (*)(void*)> multi;
    std::unique_ptr<void, void (*)(void*)> easy;
  };
  Handle take_handle();

  const Path authorities_;
  std::mutex mutex_;
  std::vector<Handle> idle_;
};

/// All but letters, digits and -._~ as %XX.
std::string percent_encoded(std::string_view text);
/// The seconds since 1970 in a Date header.
std::optional<std::int64_t> parse_http_date(const std::string& text);

}  // namespace ckpt::s3
