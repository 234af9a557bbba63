#pragma once

#include "transport/s3/signature.h"

namespace ckpt::s3 {

/// A section of the AWS tools' files. A nested setting goes by "outer.inner".
using Section = std::map<std::string, std::string>;
/// By the words between the brackets. Throws, without quoting the line, if one makes no sense.
std::map<std::string, Section> parse_sections(std::string_view text, const std::string& name);

/// Nothing unless it is http:// or https://, a host, and perhaps a port and a path.
std::optional<Endpoint> parse_endpoint(std::string_view text);

/// What the AWS_* variables and files say, with the precedence that the AWS tools give them.
class Settings {
 public:
  /// Gives a variable's value, or "".
  using Environment = std::function<std::string(const char*)>;

  /// Reads the files. Refuses one that is malformed, and a profile that is named but missing.
  explicit Settings(Environment environment = setting);

  std::string variable(const char* name) const { return environment_(name); }
  const std::string& profile_name() const { return profile_; }
  /// Empty if it is not set.
  std::string of_profile(const std::string& profile, const std::string& key) const;
  /// The variable, or else the setting of the chosen profile.
  std::string get(const char* variable, const std::string& key) const;

  std::string region() const;
  Path authorities() const { return get("AWS_CA_BUNDLE", "ca_bundle"); }
  /// Of "s3" or "sts". Empty if it is AWS's.
  std::string custom_endpoint(const std::string& service) const;
  Endpoint endpoint_of(const std::string& service) const;
  Endpoint endpoint_of_bucket(const std::string& bucket) const;

 private:
  std::map<std::string, Section> read(const char* variable, const char* usual_name) const;

  Environment environment_;
  std::string profile_;
  std::map<std::string, Section> sections_;  // by their names in the config file
};

/// Refuses a variable of this process that is set but blank, where doing without it would send a
/// snapshot to AWS and not to the user's store, or trust more authorities than the user's.
void refuse_blank_guards(const Settings& settings);

Error bad_setting(const std::string& problem);

}  // namespace ckpt::s3
