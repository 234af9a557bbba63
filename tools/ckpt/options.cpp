#include "tools/ckpt/options.h"

#include <fmt/core.h>
#include <sys/stat.h>
#include <unistd.h>

#include <limits>

#include "tools/ckpt/option_values.h"

namespace ckpt::cli {
namespace {

constexpr const char* kCommon = "Common options";
constexpr const char* kDuration = "a duration, such as 500ms or 30s";
constexpr const char* kPathWithoutLures =
    "a path on this host that has no user's link to what another owns; give the real path";

constexpr Duration kLongestSpan = std::chrono::days(36'500);

// `parse` turns text into an optional value.
template <typename Parse>
auto parse_or_refuse(const std::string& name, std::string text, const Parse& parse,
                     const std::string& expected) {
  // As a script or a file with CRLF leaves them.
  text.erase(text.find_last_not_of("\r\n") + 1);
  const auto value = parse(text);
  if (!value) throw CLI::ValidationError(name, fmt::format("\"{}\" is not {}", text, expected));
  return *value;
}

template <typename T>
void assign(const Target<T>& target, const T& value) {
  target.set(value);
}

void assign(auto* target, const auto& value) { *target = value; }

// `target` is a Target, or a pointer.
template <typename Parse>
CLI::Option* add_parsed(CLI::App& app, const std::string& name, const auto& target,
                        const Parse& parse, const std::string& expected, Help help) {
  const auto take = [=, parse = std::decay_t<Parse>(parse)](const std::string& text) {
    assign(target, parse_or_refuse(name, text, parse, expected));
  };
  return app.add_option_function<std::string>(name, take, help);
}

// `take` gets the value of each occurrence.
template <typename Take, typename Parse>
CLI::Option* add_repeatable(CLI::App& app, const char* name, Take take, Parse parse, Help help,
                            const std::string& expected) {
  const auto take_all = [=](const std::vector<std::string>& texts) {
    for (const std::string& text : texts) take(parse_or_refuse(name, text, parse, expected));
  };
  return app.add_option_function<std::vector<std::string>>(name, take_all, help)
      ->allow_extra_args(false);
}

std::optional<Duration> parse_timeout(const std::string& text) { return parse_duration(text); }

template <typename Number>
std::optional<Number> parse_between(const std::string& text, Number low, Number high) {
  const std::vector<std::string_view> words = split(text, " \t\r\n");
  if (words.size() != 1 || words[0].find_first_not_of("0123456789") != std::string_view::npos) {
    return std::nullopt;
  }
  const std::uint64_t value = leading_number(words[0]).value_or(UINT64_MAX);
  if (value < static_cast<std::uint64_t>(low) || value > static_cast<std::uint64_t>(high))
    return {};
  return static_cast<Number>(value);
}

std::optional<std::vector<std::string>> parse_list(const std::string& text) {
  const std::vector<std::string_view> words = split(text, ", ");
  if (words.empty()) return std::nullopt;
  return std::vector<std::string>(words.begin(), words.end());
}

// For what root will write to. Another user's link must not lead that to what is not that user's.
std::optional<Path> parse_path_without_lures(const std::string& text) {
  std::optional<Path> path = parse_path(text);
  if (!path) return std::nullopt;
  Path part;
  for (const Path& name : std::filesystem::absolute(text)) {
    struct stat link {};
    struct stat target {};
    if (::lstat((part /= name).c_str(), &link) == 0 && S_ISLNK(link.st_mode) && link.st_uid != 0 &&
        link.st_uid != ::geteuid() &&
        (::stat(part.c_str(), &target) != 0 || target.st_uid != link.st_uid))
      return std::nullopt;
  }
  return path;
}

template <typename Enum>
void add_choice(CLI::App& app, const char* name, Enum& target, const std::string& choices,
                const char* help) {
  const auto parse = [choices](const std::string& text) -> std::optional<Enum> {
    const std::vector<std::string_view> names = split(choices, "|");
    const auto found = std::find(names.begin(), names.end(), trimmed(text));
    if (found == names.end()) return std::nullopt;
    return static_cast<Enum>(found - names.begin());
  };
  add_parsed(app, name, &target, parse, "one of " + choices, help)->type_name(choices);
}

}  // namespace

CLI::Option* add(CLI::App& app, const char* name, bool& target, Help help) {
  return app.add_flag(name, target, help);
}

CLI::Option* add(CLI::App& app, const char* name, pid_t& target, Help help) {
  const auto parse = [](const std::string& text) {
    return parse_between<pid_t>(text, 1, std::numeric_limits<pid_t>::max());
  };
  return add_parsed(app, name, &target, parse, "a PID", help)->type_name("PID");
}

CLI::Option* add(CLI::App& app, const char* name, Signal& target, Help help) {
  return add_parsed(app, name, &target, parse_signal,
                    "a signal that a job can handle, such as USR1", help)
      ->type_name("NAME");
}

CLI::Option* add(CLI::App& app, const char* name, std::vector<std::string>& target, Help help) {
  return add_parsed(app, name, &target, parse_list, "a list", help)->type_name("ID,...");
}

CLI::Option* add(CLI::App& app, const char* name, std::vector<Path>& target, Help help) {
  const auto take = [&target](const Path& path) { target.push_back(path); };
  return add_repeatable(app, name, take, parse_path_without_lures, help, kPathWithoutLures)
      ->type_name("PATH");
}

CLI::Option* add(CLI::App& app, const char* name, std::vector<KeyValue>& target, Help help) {
  const auto take = [&target](const KeyValue& pair) {
    std::erase_if(target, [&](const KeyValue& earlier) { return earlier.key == pair.key; });
    target.push_back(pair);
  };
  return add_repeatable(app, name, take, parse_key_value, help,
                        "KEY=VALUE, with a key of up to 63 letters, digits and _./- and a value "
                        "of one line of UTF-8")
      ->type_name("KEY=VALUE");
}

CLI::Option* add(CLI::App& app, const char* name, const Target<Path>& target, Help help) {
  return add_parsed(app, name, target, parse_path, "a path on this host", help)->type_name("PATH");
}

CLI::Option* add(CLI::App& app, const char* name, const Target<Location>& target, Help help) {
  return add_parsed(app, name, target, parse_location,
                    "a directory, tcp://HOST:PORT/NAME, -, or s3://BUCKET/NAME with a NAME of up "
                    "to 900 bytes of UTF-8 and no empty, . or .. part",
                    help)
      ->type_name("LOCATION");
}

CLI::Option* add(CLI::App& app, const char* name, const Target<PeerAddress>& target, Help help) {
  return add_parsed(app, name, target, parse_host_and_port, "ADDRESS:PORT", help)
      ->type_name("ADDRESS:PORT");
}

CLI::Option* add(CLI::App& app, const char* name, const Target<Duration>& target, Help help) {
  const auto parse = [](const std::string& text) { return parse_duration(text, kLongestSpan); };
  return add_parsed(app, name, target, parse, kDuration, help)->type_name("DURATION");
}

CLI::Option* add(CLI::App& app, const char* name, const Target<unsigned>& target, Help help) {
  const auto parse = [](const std::string& text) { return parse_between(text, 0U, UINT_MAX); };
  return add_parsed(app, name, target, parse, "a number", help)->type_name("N");
}

void add_common_options(CLI::App& app, Invocation& invocation) {
  service::Settings& settings = invocation.request.settings;
  app.option_defaults()->group(kCommon);
  app.add_flag("--json", invocation.output.json, "Print one JSON object, on failure too");
  app.add_flag("-q,--quiet", invocation.output.quiet, "Print only answers and errors");
  app.add_flag("-v,--verbose", invocation.is_verbose,
               "Print each step, and CRIU's log if it fails");
  add(app, "--trace", settings.trace, "Write a trace that opens in Perfetto");
  add_parsed(app, "--metrics-file", &settings.metrics_file, parse_path_without_lures,
             kPathWithoutLures, "Count the result in this file, for Prometheus")
      ->type_name("PATH");
  add_parsed(
      app, "--threads", &settings.threads,
      [](const std::string& text) { return parse_between(text, 1U, 256U); }, "between 1 and 256",
      "Codec threads (default: the usable cores, up to 32)")
      ->type_name("N");
  add_parsed(app, "--host-mem", &settings.host_memory, parse_size, "a size, such as 512M or 1.5GiB",
             "Memory for a spool and for reading ahead (default: what can be spared)")
      ->type_name("SIZE");
  add(app, "--spool", settings.spool,
      "Where a snapshot waits on its way (default: /dev/shm, or /var/tmp)");
  // The choices are in the order of their enums.
  add_choice(app, "--compress", settings.compression, "auto|always|never",
             "auto compresses as much as makes the command faster");
  add_choice(app, "--engine", settings.engine, "auto|stream|driver|device",
             "auto takes the fastest that suits the job and the driver");
  add_choice(app, "--io", settings.io, "auto|uring|sync", "auto uses io_uring where it helps");
  add_parsed(app, "--lock-timeout", &settings.lock_timeout, parse_timeout, kDuration,
             "How long GPU work may take to finish (default: 30s; 0 is no limit)")
      ->type_name("DURATION");
  add_parsed(app, "--wait-gpu", &settings.wait_for_gpu, parse_timeout, kDuration,
             "How long to wait for free GPU memory (default: 0)")
      ->type_name("DURATION");
  Credentials& credentials = settings.credentials;
  // Not resolved: it may be a pipe of the shell's, or a link that follows a rotating secret.
  const auto absolute = [](const std::string& text) {
    return text.empty() ? std::nullopt : std::optional(std::filesystem::absolute(text));
  };
  add_parsed(app, "--key-file", &credentials.key_file, absolute, "a path",
             "The key that both nodes have (default: $CKPT_KEY_FILE)")
      ->type_name("PATH");
  add_parsed(app, "--encrypt-key", &settings.encrypt_key_file, absolute, "a path",
             "Encrypt snapshots with this key, and read no others (default: $CKPT_ENCRYPT_KEY)")
      ->type_name("PATH");
  app.add_flag("--insecure", credentials.insecure,
               "Talk to other nodes in plain text, with no key");
  add_parsed(app, "--peer-timeout", &settings.peer_timeout, parse_timeout, kDuration,
             "How long to go on trying a broken link or a failing bucket (default: 60s)")
      ->type_name("DURATION");
  const auto allow = [&](const std::vector<std::string>& texts) {
    // A script may name one that only a later release knows.
    for (const std::string& text : texts) {
      if (const auto id = parse_error_id(trimmed(text))) settings.allowed.push_back(*id);
    }
  };
  app.add_option_function<std::vector<std::string>>(
         "--allow", allow, "Accept the difference that a blocker with this id names; repeatable")
      ->type_name("ID")
      ->delimiter(',')
      ->allow_extra_args(false);
  app.add_option("--before", settings.hooks.before,
                 "A shell command to run first; if it fails, so does ckpt")
      ->type_name("COMMAND");
  app.add_option("--after", settings.hooks.after,
                 "A shell command to run last, after a failure too")
      ->type_name("COMMAND");
  const auto as_given = [](const std::string& text) { return std::optional<Path>(text); };
  add_parsed(app, "--criu", &settings.criu, as_given, "",
             "The CRIU program (default: $CKPT_CRIU, or the one installed with ckpt)")
      ->type_name("PATH");
}

}  // namespace ckpt::cli
