#pragma once

#include "core/base/cancellation.h"
#include "transport/s3/settings.h"

namespace ckpt::s3 {

/// Finds an access key where the AWS tools would, and renews one that expires. Any thread may use
/// it. It keeps the references.
class CredentialChain {
 public:
  CredentialChain(const Settings& settings, Http& http, Cancellation cancellation, Duration timeout)
      : settings_(settings), http_(http), cancellation_(cancellation), timeout_(timeout) {}

  AccessKey current();
  /// The store says that `key` has expired. Returns whether there is another by now.
  bool replace(const AccessKey& key);
  /// Where the key came from, for messages.
  std::string origin();
  /// `text`, which a server has sent, without any of our secrets.
  std::string without_secrets(std::string text);

 private:
  void renew();
  AccessKey find();
  std::optional<AccessKey> from_profile(const std::string& name, int depth);
  AccessKey from_web_identity(const Path& token_file, const std::string& role);
  AccessKey from_role(const AccessKey& base, const std::string& profile);
  AccessKey from_process(const std::string& command);
  std::optional<AccessKey> from_environment();
  std::optional<AccessKey> from_container();
  std::optional<AccessKey> from_instance();
  std::string session_name() const;
  std::string read_token(const Path& file);
  HttpReply ask(HttpRequest request);
  AccessKey require(const std::optional<AccessKey>& key, const HttpReply& reply);

  const Settings& settings_;
  Http& http_;
  const Cancellation cancellation_;
  const Duration timeout_;
  std::recursive_mutex mutex_;
  AccessKey key_;
  std::int64_t renewal_time_ = 0;
  std::string origin_;
  std::vector<std::string> secrets_;
};

}  // namespace ckpt::s3
