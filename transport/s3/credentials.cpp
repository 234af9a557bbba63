#include "transport/s3/credentials.h"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>

#include "core/base/log.h"
#include "core/encryption/cipher.h"
#include "core/os/subprocess.h"
#include "transport/s3/backoff.h"
#include "transport/s3/replies.h"

namespace ckpt::s3 {
namespace {

constexpr std::int64_t kRenewalLead = 300;
constexpr int kRolesInChainMax = 8;
constexpr const char* kFormType = "application/x-www-form-urlencoded";

Error no_credentials(const std::string& problem) {
  return {Outcome::kRefused, problem,
          "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, or check the role. "
          "Note that sudo drops those variables, and has root's ~/.aws.",
          ErrorId::kNoCredentials};
}

// As the AWS tools do, this lets a token go in plain text only to this host or a container agent.
bool may_get_a_token(const Endpoint& endpoint) {
  const std::string host =
      endpoint.host.substr(0, endpoint.host.find(':', endpoint.host.rfind(']') + 1));
  const bool is_loopback =
      host.starts_with("127.") && host.find_first_not_of("0123456789.") == std::string::npos;
  return endpoint.scheme == "https" || is_loopback || host == "localhost" || host == "[::1]" ||
         host == "169.254.170.2" || host == "169.254.170.23" || host == "[fd00:ec2::23]";
}

}  // namespace

AccessKey CredentialChain::current() {
  const std::lock_guard lock(mutex_);
  if (std::time(nullptr) < renewal_time_) return key_;
  try {
    renew();
  } catch (const Error& error) {
    if (std::time(nullptr) >= key_.expires.value_or(0)) throw;
    log::note(error.what());
    renewal_time_ = std::min(std::time(nullptr) + 30, *key_.expires);
  }
  return key_;
}

bool CredentialChain::replace(const AccessKey& key) {
  const std::lock_guard lock(mutex_);
  const auto is_same = [&] { return key_.id == key.id && key_.token == key.token; };
  if (is_same()) renew();
  return !is_same();
}

void CredentialChain::renew() {
  key_ = find();
  secrets_.insert(secrets_.end(), {key_.secret, key_.token});
  const std::int64_t now = std::time(nullptr);
  renewal_time_ = key_.expires
                      ? std::max({*key_.expires - kRenewalLead, (now + *key_.expires) / 2, now + 1})
                      : INT64_MAX;
  log::detail("the credentials for S3 come from " + origin_);
}

std::string CredentialChain::origin() {
  const std::lock_guard lock(mutex_);
  return origin_;
}

std::string CredentialChain::without_secrets(std::string text) {
  const std::lock_guard lock(mutex_);
  for (const std::string& secret : secrets_) {
    for (std::size_t at = 0; !secret.empty() && (at = text.find(secret, at)) != std::string::npos;)
      text.replace(at++, secret.size(), "*");
  }
  return text.substr(0, 500);
}

AccessKey CredentialChain::find() {
  if (const auto key = from_environment()) return *key;
  if (const Path file = settings_.variable("AWS_WEB_IDENTITY_TOKEN_FILE"); !file.empty())
    return from_web_identity(file, settings_.variable("AWS_ROLE_ARN"));
  if (const auto key = from_profile(settings_.profile_name(), 0)) return *key;
  if (const auto key = from_container()) return *key;
  if (const auto key = from_instance()) return *key;
  const std::string file = settings_.variable("AWS_SHARED_CREDENTIALS_FILE");
  throw no_credentials(fmt::format(
      "there are no credentials for S3, in the environment or for the profile \"{}\" in {}",
      settings_.profile_name(), file.empty() ? "~/.aws" : file));
}

std::optional<AccessKey> CredentialChain::from_environment() {
  const AccessKey key{settings_.variable("AWS_ACCESS_KEY_ID"),
                      settings_.variable("AWS_SECRET_ACCESS_KEY"),
                      settings_.variable("AWS_SESSION_TOKEN")};
  if (key.id.empty() != key.secret.empty())
    throw no_credentials("only one of AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY is set");
  origin_ = "AWS_ACCESS_KEY_ID";
  return key.id.empty() ? std::nullopt : std::optional(key);
}

std::optional<AccessKey> CredentialChain::from_profile(const std::string& name, int depth) {
  const auto get = [&](const char* key) { return settings_.of_profile(name, key); };
  const std::string origin = origin_ = fmt::format("the profile \"{}\"", name);
  if (depth > kRolesInChainMax) throw bad_setting(origin + " is its own source_profile");
  AccessKey own{get("aws_access_key_id"), get("aws_secret_access_key"), get("aws_session_token")};
  if (!get("web_identity_token_file").empty())
    return from_web_identity(get("web_identity_token_file"), get("role_arn"));
  if (!get("role_arn").empty() && (depth == 0 || own.id.empty())) {
    const std::string source = get("credential_source");
    const auto base = source == "Environment"    ? from_environment()
                      : source == "EcsContainer" ? from_container()
                      : source == "Ec2InstanceMetadata"
                          ? from_instance()
                          : from_profile(get("source_profile"), depth + 1);
    if (!base) {
      throw no_credentials(fmt::format("{} has a role, but its source \"{}\" has no credentials",
                                       origin, source.empty() ? get("source_profile") : source));
    }
    origin_ = "the role of " + origin;
    return from_role(*base, name);
  }
  if (own.id.empty() != own.secret.empty()) throw no_credentials(origin + " has only half a key");
  if (!own.id.empty()) return own;
  if (!get("credential_process").empty()) return from_process(get("credential_process"));
  if (get("sso_session").empty() && get("sso_start_url").empty()) return std::nullopt;
  throw Error(Outcome::kRefused, origin + " uses single sign-on, which ckpt cannot do itself",
              "Use a profile whose credential_process is `aws configure export-credentials "
              "--profile NAME`.",
              ErrorId::kNoCredentials);
}

std::string CredentialChain::session_name() const {
  const std::string name = settings_.get("AWS_ROLE_SESSION_NAME", "role_session_name");
  return name.empty() ? "ckpt" : name;
}

// Anew each time, since its owner replaces it.
std::string CredentialChain::read_token(const Path& file) {
  const std::optional<std::string> text = read_text(file);
  if (!text) throw no_credentials(os_error("read the token " + file.string(), errno).what());
  return secrets_.emplace_back(trimmed(*text));
}

AccessKey CredentialChain::from_web_identity(const Path& token_file, const std::string& role) {
  origin_ = "the web identity in " + token_file.string();
  const std::string form = query_text({{"Action", "AssumeRoleWithWebIdentity"},
                                       {"Version", "2011-06-15"},
                                       {"RoleArn", role},
                                       {"RoleSessionName", session_name()},
                                       {"WebIdentityToken", read_token(token_file)}});
  const HttpReply reply = ask({"POST",
                               settings_.endpoint_of("sts").url() + "/",
                               {{"content-type", kFormType}},
                               text_bytes(form)});
  return require(parse_role_key(reply.body), reply);
}

AccessKey CredentialChain::from_role(const AccessKey& base, const std::string& profile) {
  secrets_.insert(secrets_.end(), {base.secret, base.token});
  Query fields = {{"Action", "AssumeRole"},
                  {"Version", "2011-06-15"},
                  {"RoleArn", settings_.of_profile(profile, "role_arn")},
                  {"RoleSessionName", session_name()},
                  {"ExternalId", settings_.of_profile(profile, "external_id")},
                  {"DurationSeconds", settings_.of_profile(profile, "duration_seconds")}};
  std::erase_if(fields, [](const auto& field) { return field.second.empty(); });
  const std::string form = query_text(fields);
  HttpRequest request{"POST", "", {{"content-type", kFormType}}, text_bytes(form)};
  address_and_sign(request, settings_.endpoint_of("sts"), {},
                   {base, settings_.region(), "sts", sha256_of(request.body), std::time(nullptr)});
  const HttpReply reply = ask(request);
  return require(parse_role_key(reply.body), reply);
}

AccessKey CredentialChain::from_process(const std::string& command) {
  origin_ = "the credential_process of " + origin_;
  const OutputCapture output;
  Subprocess process({.command = {"/bin/sh", "-c", command},
                      .descriptors = {{1, output.fd()}, {2, STDERR_FILENO}}});
  std::optional<int> status;
  poll_until([&] { return (status = process.wait(kPollInterval)).has_value(); }, origin_,
             cancellation_, Duration(0));
  if (const auto key = parse_json_key(output.text()); key && status == 0) return *key;
  throw no_credentials(fmt::format("{} gave no key, and ended with status {}", origin_, *status));
}

std::optional<AccessKey> CredentialChain::from_container() {
  const std::string relative = settings_.variable("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI");
  HttpRequest request{.url = relative.empty()
                                 ? settings_.variable("AWS_CONTAINER_CREDENTIALS_FULL_URI")
                                 : "http://169.254.170.2" + relative,
                      .avoids_proxy = true};
  if (request.url.empty()) return std::nullopt;
  const auto endpoint =
      parse_endpoint(request.url.substr(0, request.url.find('/', sizeof "https:/")));
  if (!endpoint || !may_get_a_token(*endpoint)) {
    throw bad_setting(
        "AWS_CONTAINER_CREDENTIALS_FULL_URI must use https, or lead to this host or its agent");
  }
  origin_ = "the container's role";
  const Path file = settings_.variable("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE");
  const std::string token =
      file.empty() ? secrets_.emplace_back(settings_.variable("AWS_CONTAINER_AUTHORIZATION_TOKEN"))
                   : read_token(file);
  if (!token.empty()) request.headers["authorization"] = token;
  const HttpReply reply = ask(request);
  return require(parse_json_key(reply.body), reply);
}

std::optional<AccessKey> CredentialChain::from_instance() {
  if (::strcasecmp(settings_.variable("AWS_EC2_METADATA_DISABLED").c_str(), "true") == 0)
    return std::nullopt;
  const std::string custom =
      settings_.get("AWS_EC2_METADATA_SERVICE_ENDPOINT", "ec2_metadata_service_endpoint");
  const auto endpoint = parse_endpoint(custom.empty() ? "http://169.254.169.254" : custom);
  if (!endpoint) throw bad_setting("AWS_EC2_METADATA_SERVICE_ENDPOINT is not a URL");
  origin_ = "the instance's role";
  HttpRequest request{.method = "PUT",
                      .url = endpoint->url() + "/latest/api/token",
                      .headers = {{"x-aws-ec2-metadata-token-ttl-seconds", "300"}},
                      .patience = std::chrono::seconds(1),
                      .avoids_proxy = true};
  // Most hosts have no such service, and must not be kept waiting for it.
  HttpReply token = http_.send(request);
  if (is_transient(token) && (token.status != 0 || !key_.id.empty())) token = ask(request);
  if (!token.is_good()) return std::nullopt;
  request.method = "GET";
  request.url = endpoint->url() + "/latest/meta-data/iam/security-credentials/";
  request.headers = {{"x-aws-ec2-metadata-token", secrets_.emplace_back(trimmed(token.body))}};
  const HttpReply role = ask(request);
  if (!role.is_good()) return std::nullopt;
  request.url += trimmed(role.body);
  const HttpReply reply = ask(request);
  return require(parse_json_key(reply.body), reply);
}

HttpReply CredentialChain::ask(HttpRequest request) {
  request.is_unwanted = [this] { return cancellation_.is_requested(); };
  // A paused job may be waiting for the key to be renewed.
  request.patience = std::min(request.patience, timeout_);
  const auto deadline = Clock::now() + std::min<Duration>(timeout_, std::chrono::seconds(5));
  for (Backoff backoff;;) {
    HttpReply reply = http_.send(request);
    cancellation_.throw_if_requested();
    const std::string code = parse_fault(reply.body).value_or(Fault()).code;
    const bool may_pass =
        is_transient(reply) || code == "Throttling" || code == "IDPCommunicationError";
    if (!may_pass || !backoff.pause(deadline, request.is_unwanted)) return reply;
  }
}

AccessKey CredentialChain::require(const std::optional<AccessKey>& key, const HttpReply& reply) {
  if (key && reply.is_good()) return *key;
  const std::optional<Fault> fault = parse_fault(reply.body);
  throw no_credentials(fmt::format(
      "cannot get credentials from {}: {}", origin_,
      without_secrets(fault ? fault->code + ": " + fault->message
                      : reply.status == 0
                          ? reply.body
                          : fmt::format("an answer with status {} has none", reply.status))));
}

}  // namespace ckpt::s3
