#include "transport/s3/settings.h"

#include <fmt/format.h>
#include <pwd.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>

namespace ckpt::s3 {
namespace {

constexpr std::uintmax_t kFileBytesMax = 4 * kMiB;

std::string_view without_comment(std::string_view line) {
  for (std::size_t i = 0; i < line.size(); ++i) {
    if ((line[i] == '#' || line[i] == ';') && (i == 0 || line[i - 1] == ' ' || line[i - 1] == '\t'))
      return line.substr(0, i);
  }
  return line;
}

}  // namespace

Error bad_setting(const std::string& problem) {
  return {Outcome::kRefused, problem, "Correct it in the AWS_* variables or the files in ~/.aws.",
          ErrorId::kBadSetting};
}

void refuse_blank_guards(const Settings& settings) {
  const auto refuse_if_set = [](const char* variable) {
    if (std::getenv(variable) == nullptr) return;
    throw Error(Outcome::kRefused, fmt::format("{} is set, but blank", variable),
                "Give it a value, or unset it.", ErrorId::kBadSetting);
  };
  if (settings.authorities().empty()) refuse_if_set("AWS_CA_BUNDLE");
  if (!settings.custom_endpoint("s3").empty()) return;
  refuse_if_set("AWS_ENDPOINT_URL_S3");
  refuse_if_set("AWS_ENDPOINT_URL");
}

std::map<std::string, Section> parse_sections(std::string_view text, const std::string& name) {
  if (text.find('\0') != std::string_view::npos) throw bad_setting(name + " is not UTF-8 text");
  if (text.starts_with("\xef\xbb\xbf")) text.remove_prefix(3);
  std::map<std::string, Section> sections;
  Section* section = nullptr;
  std::string* last_value = nullptr;  // which an indented line may continue
  std::string outer;
  std::size_t outer_indent = 0;
  for (const std::string_view whole : split(text, "\r\n")) {
    const std::string_view line = trimmed(without_comment(whole));
    if (line.empty()) continue;
    const std::size_t indent = whole.find_first_not_of(" \t");
    const std::size_t equals = line.find_first_of("=:");
    if (line.starts_with('[') && line.find(']') != std::string_view::npos) {
      const auto words = split(line.substr(1, line.find(']') - 1), " \t\"");
      section = &sections[fmt::format("{}", fmt::join(words, " "))];
      outer.clear();
      last_value = nullptr;
    } else if (last_value != nullptr && outer.empty() && indent > outer_indent &&
               (equals == std::string_view::npos || line.starts_with('-'))) {
      *last_value += fmt::format(" {}", trimmed(whole));
    } else if (section != nullptr && equals != std::string_view::npos) {
      std::string key(trimmed(line.substr(0, equals)));
      std::ranges::transform(key, key.begin(), [](unsigned char c) { return std::tolower(c); });
      // In a command, # and ; start no comment.
      const std::string_view value =
          trimmed((key == "credential_process" ? trimmed(whole) : line).substr(equals + 1));
      const bool is_nested = !outer.empty() && indent > outer_indent;
      last_value = &((*section)[is_nested ? outer + key : key] = value);
      if (is_nested) continue;
      outer = value.empty() ? key + "." : "";
      outer_indent = indent;
    } else {
      throw bad_setting(fmt::format("line {} of {} is neither a [section] nor a setting within one",
                                    std::count(text.data(), whole.data(), '\n') + 1, name));
    }
  }
  return sections;
}

std::optional<Endpoint> parse_endpoint(std::string_view text) {
  const std::size_t colon = text.find("://");
  if (colon == std::string_view::npos) return std::nullopt;
  Endpoint endpoint{std::string(text.substr(0, colon))};
  text.remove_prefix(colon + 3);
  while (text.ends_with('/')) text.remove_suffix(1);
  endpoint.host = text.substr(0, text.find('/'));
  endpoint.path = text.substr(endpoint.host.size());
  const bool is_sound = (endpoint.scheme == "http" || endpoint.scheme == "https") &&
                        !endpoint.host.empty() && is_made_of(endpoint.host, ".-_:[]") &&
                        is_made_of(endpoint.path, "/.-_~");
  return is_sound ? std::optional(endpoint) : std::nullopt;
}

Settings::Settings(Environment environment)
    : environment_(std::move(environment)), profile_(variable("AWS_PROFILE")) {
  sections_ = read("AWS_CONFIG_FILE", "config");
  if (sections_.contains("default")) sections_["profile default"].merge(sections_["default"]);
  for (const auto& [name, section] : read("AWS_SHARED_CREDENTIALS_FILE", "credentials")) {
    Section& profile = sections_["profile " + name];
    for (const auto& [key, value] : section) profile[key] = value;
  }
  if (profile_.empty()) profile_ = variable("AWS_DEFAULT_PROFILE");
  if (!profile_.empty() && !sections_.contains("profile " + profile_))
    throw bad_setting(fmt::format("there is no AWS profile called \"{}\"", profile_));
  if (profile_.empty()) profile_ = "default";
}

std::map<std::string, Section> Settings::read(const char* variable_name,
                                              const char* usual_name) const {
  std::string path = variable(variable_name);
  if (path.empty()) path = fmt::format("~/.aws/{}", usual_name);
  if (path.starts_with("~/")) {
    const std::string home = variable("HOME");
    const passwd* user = home.empty() ? ::getpwuid(::geteuid()) : nullptr;
    path.replace(0, 1, user != nullptr ? user->pw_dir : home);
  }
  std::error_code missing;
  if (!std::filesystem::is_regular_file(path, missing)) return {};
  if (std::filesystem::file_size(path, missing) > kFileBytesMax)
    throw bad_setting(fmt::format("{} is bigger than {}", path, format_size(kFileBytesMax)));
  const std::optional<std::string> text = read_text(path);
  if (!text) throw os_error("read " + path, errno).as(Outcome::kRefused);
  return parse_sections(*text, path);
}

std::string Settings::of_profile(const std::string& profile, const std::string& key) const {
  const auto section = sections_.find("profile " + profile);
  return section != sections_.end() && section->second.contains(key) ? section->second.at(key) : "";
}

std::string Settings::get(const char* variable_name, const std::string& key) const {
  const std::string value = variable(variable_name);
  return value.empty() ? of_profile(profile_, key) : value;
}

std::string Settings::region() const {
  std::string region = variable("AWS_REGION");
  if (region.empty()) region = get("AWS_DEFAULT_REGION", "region");
  if (!is_made_of(region, "-_")) throw bad_setting(fmt::format("\"{}\" is not a region", region));
  return region.empty() ? "us-east-1" : region;
}

std::string Settings::custom_endpoint(const std::string& service) const {
  Section services;
  if (const auto found = sections_.find("services " + of_profile(profile_, "services"));
      found != sections_.end())
    services = found->second;
  for (const std::string& url :
       {variable(service == "s3" ? "AWS_ENDPOINT_URL_S3" : "AWS_ENDPOINT_URL_STS"),
        variable("AWS_ENDPOINT_URL"), services[service + ".endpoint_url"],
        of_profile(profile_, "endpoint_url")}) {
    if (!url.empty()) return url;
  }
  return "";
}

Endpoint Settings::endpoint_of(const std::string& service) const {
  const std::string url = custom_endpoint(service);
  if (url.empty()) {
    return {"https", fmt::format("{}.{}.amazonaws.com{}", service, region(),
                                 region().starts_with("cn-") ? ".cn" : "")};
  }
  // It is not quoted, since it may hold a password.
  const std::optional<Endpoint> endpoint = parse_endpoint(url);
  if (endpoint) return *endpoint;
  throw bad_setting(
      fmt::format("the endpoint for {} is not of the form http[s]://HOST[:PORT][/PATH]", service));
}

Endpoint Settings::endpoint_of_bucket(const std::string& bucket) const {
  Endpoint endpoint = endpoint_of("s3");
  const std::string style = of_profile(profile_, "s3.addressing_style");
  // A certificate's wildcard covers no name with a dot.
  const bool fits_a_host = std::ranges::all_of(
      bucket, [](char c) { return (c >= 'a' && c <= 'z') || (c >= '0' && c <= '9') || c == '-'; });
  if (style == "virtual" || (style != "path" && fits_a_host && custom_endpoint("s3").empty())) {
    endpoint.host.insert(0, bucket + ".");
  } else {
    endpoint.path += "/" + bucket;
  }
  return endpoint;
}

}  // namespace ckpt::s3
