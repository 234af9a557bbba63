#include "tools/ckpt/options.h"

#include <sys/stat.h>
#include <unistd.h>

#include <climits>

#include "core/base/log.h"
#include "tools/ckpt/option_values.h"

namespace ckpt::cli {
namespace {

constexpr const char* kCommon = "Common options";
constexpr const char* kDuration = "a duration, such as 500ms or 30s";

constexpr Duration kLongestSpan = std::chrono::days(36'500);

// `take` gets the value of each occurrence.
CLI::Option* add_repeatable(CLI::App& app, const char* name, auto take, Help help,
                            const auto& syntax) {
  const auto take_all = [=](const std::vector<std::string>& texts) {
    for (const std::string& text : texts) take(syntax.read(name, text));
  };
  return app.add_option_function<std::vector<std::string>>(name, take_all, help)
      ->allow_extra_args(false)
      ->type_name(syntax.type_name);
}

template <typename Number>
auto between(Number low, Number high) {
  return [=](const std::string& text) -> std::optional<Number> {
    const std::string_view digits = trimmed(text);
    if (digits.find_first_not_of("0123456789") != std::string_view::npos) return std::nullopt;
    const std::uint64_t value = leading_number(digits).value_or(UINT64_MAX);
    if (std::cmp_less(value, low) || std::cmp_greater(value, high)) return std::nullopt;
    return static_cast<Number>(value);
  };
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
    const struct stat link = lstat_of(part /= name);
    struct stat target {};
    if (S_ISLNK(link.st_mode) && link.st_uid != 0 && link.st_uid != ::geteuid() &&
        (::stat(part.c_str(), &target) != 0 || target.st_uid != link.st_uid))
      return std::nullopt;
  }
  return path;
}

Syntax<Path> path_without_lures() {
  return {"PATH",
          "a path on this host that has no user's link to what another owns; give the real path",
          parse_path_without_lures};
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
  add(app, name, target, help, Syntax<Enum>{choices, "one of " + choices, parse});
}

}  // namespace

CLI::Option* add(CLI::App& app, const char* name, bool& target, Help help) {
  return app.add_flag(name, target, help);
}

CLI::Option* add(CLI::App& app, const char* name, std::vector<Path>& target, Help help) {
  const auto take = [&target](const Path& path) { target.push_back(path); };
  return add_repeatable(app, name, take, help, path_without_lures());
}

CLI::Option* add(CLI::App& app, const char* name, std::vector<KeyValue>& target, Help help) {
  const auto take = [&target](const KeyValue& pair) {
    std::erase_if(target, [&](const KeyValue& earlier) { return earlier.key == pair.key; });
    target.push_back(pair);
  };
  constexpr const char* kExpected =
      "KEY=VALUE, with a key of up to 63 letters, digits and _./- and a value of one line of UTF-8";
  return add_repeatable(app, name, take, help,
                        Syntax<KeyValue>{"KEY=VALUE", kExpected, parse_key_value});
}

Syntax<pid_t> syntax_for(pid_t /*target*/) { return {"PID", "a PID", between(1, INT_MAX)}; }

Syntax<unsigned> syntax_for(unsigned /*target*/) {
  return {"N", "a number", between(0U, UINT_MAX)};
}

Syntax<std::int64_t> syntax_for(std::int64_t /*target*/) {
  return {"N", "a whole number, such as -1 or 2", [](const std::string& text) {
            std::int32_t value = 0;
            return CLI::detail::lexical_cast(std::string(trimmed(text)), value)
                       ? std::optional<std::int64_t>(value)
                       : std::nullopt;
          }};
}

Syntax<std::uint64_t> size_syntax() {
  return {"SIZE", "a size, such as 512M or 1.5GiB", parse_size};
}

Syntax<Signal> syntax_for(Signal /*target*/) {
  return {"NAME", "a signal that a job can handle, such as USR1", parse_signal};
}

Syntax<Duration> syntax_for(Duration /*target*/) {
  return {"DURATION", kDuration,
          [](const auto& text) { return parse_duration(text, kLongestSpan); }};
}

Syntax<Path> syntax_for(const Path& /*target*/) {
  return {"PATH", "a path on this host", parse_path};
}

Syntax<Location> syntax_for(const Location& /*target*/) {
  return {"LOCATION",
          "a directory, tcp://HOST:PORT/NAME, -, or s3://BUCKET/NAME with a NAME of up "
          "to 900 bytes of UTF-8 and no empty, . or .. part",
          parse_location};
}

Syntax<PeerAddress> syntax_for(const PeerAddress& /*target*/) {
  return {"ADDRESS:PORT", "ADDRESS:PORT", parse_host_and_port};
}

Syntax<std::vector<std::string>> syntax_for(const std::vector<std::string>& /*target*/) {
  return {"ID,...", "a list", parse_list};
}

void add_common_options(CLI::App& app, Invocation& invocation) {
  service::Settings& settings = invocation.request.settings;
  app.option_defaults()->group(kCommon);
  app.add_flag("--json", invocation.output.json, "Print one JSON object, on failure too");
  app.add_flag("-q,--quiet", invocation.output.quiet, "Print only answers and errors");
  app.add_flag("-v,--verbose", invocation.is_verbose,
               "Print each step, and CRIU's log if it fails");
  add(app, "--trace", settings.trace, "Write a trace that opens in Perfetto");
  add(app, "--metrics-file", settings.metrics_file, "Count the result in this file, for Prometheus",
      path_without_lures());
  add(app, "--threads", settings.threads, "Codec threads (default: the usable cores, up to 32)",
      Syntax<unsigned>{"N", "between 1 and 256", between(1U, 256U)});
  add(app, "--host-mem", settings.host_memory,
      "Memory for a spool and for reading ahead (default: what can be spared)", size_syntax());
  add(app, "--spool", settings.spool,
      "Where a snapshot waits on its way (default: /dev/shm, or /var/tmp)");
  // The choices are in the order of their enums.
  add_choice(app, "--compress", settings.compression, "auto|always|never",
             "auto compresses as much as makes the command faster");
  add_choice(app, "--engine", settings.engine, "auto|stream|driver|device",
             "auto takes the fastest that suits the job and the driver");
  add_choice(app, "--io", settings.io, "auto|uring|sync", "auto uses io_uring where it helps");
  const Syntax<Duration> timeout{"DURATION", kDuration,
                                 [](const auto& text) { return parse_duration(text); }};
  add(app, "--lock-timeout", settings.lock_timeout,
      "How long GPU work may take to finish (default: 30s; 0 is no limit)", timeout);
  add(app, "--wait-gpu", settings.wait_for_gpu, "How long to wait for free GPU memory (default: 0)",
      timeout);
  Credentials& credentials = settings.credentials;
  // Not resolved: it may be a pipe of the shell's, or a link that follows a rotating secret.
  const auto absolute = [](const std::string& text) {
    return text.empty() ? std::nullopt : std::optional(std::filesystem::absolute(text));
  };
  const Syntax<Path> key{"PATH", "a path", absolute};
  add(app, "--key-file", credentials.key_file,
      "The key that both nodes have (default: $CKPT_KEY_FILE)", key);
  add(app, "--encrypt-key", settings.encrypt_key_file,
      "Encrypt snapshots with this key, and read no others (default: $CKPT_ENCRYPT_KEY)", key);
  app.add_flag("--insecure", credentials.insecure,
               "Talk to other nodes in plain text, with no key");
  add(app, "--peer-timeout", settings.peer_timeout,
      "How long to go on trying a broken link or a failing bucket (default: 60s)", timeout);
  const auto allow = [&](const std::vector<std::string>& texts) {
    // A script may name one that only a later release knows.
    for (const std::string& text : texts) {
      if (const auto id = parse_error_id(trimmed(text))) {
        settings.allowed.push_back(*id);
      } else {
        log::note("--allow ignores \"" + printable(text) + "\", which is no id of this release");
      }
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
  add(app, "--criu", settings.criu,
      "The CRIU program (default: $CKPT_CRIU, or the one installed with ckpt)",
      Syntax<Path>{"PATH", "", [](const std::string& text) { return Path(text); }});
}

}  // namespace ckpt::cli
