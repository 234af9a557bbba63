#include "tools/ckpt/command_line.h"

#include <fmt/core.h>
#include <sys/stat.h>
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <limits>

#include "tools/ckpt/option_values.h"
#include "transport/tcp/protocol.h"

namespace ckpt {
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

template <typename Target, typename Parse>
CLI::Option* add_parsed(CLI::App& app, const std::string& name, Target& target, const Parse& parse,
                        const std::string& expected, const std::string& help) {
  const auto assign = [&target, parse = std::decay_t<Parse>(parse), name,
                       expected](const std::string& text) {
    target = parse_or_refuse(name, text, parse, expected);
  };
  return app.add_option_function<std::string>(name, assign, help);
}

// `take` gets the value of each occurrence.
template <typename Take, typename Parse>
CLI::Option* add_repeatable(CLI::App& app, const Parameter& parameter, Take take, Parse parse,
                            const std::string& expected) {
  const auto take_all = [=](const std::vector<std::string>& texts) {
    for (const std::string& text : texts)
      take(parse_or_refuse(parameter.name, text, parse, expected));
  };
  return app
      .add_option_function<std::vector<std::string>>(parameter.name, take_all, parameter.help)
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

template <typename Target>
CLI::Option* add_path(CLI::App& app, const std::string& name, Target& target, const char* help) {
  return add_parsed(app, name, target, parse_path, "a path on this host", help)->type_name("PATH");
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
  add_parsed(app, name, target, parse, "one of " + choices, help)->type_name(choices);
}

void add_common_options(CLI::App& app, Invocation& invocation) {
  Arguments& arguments = invocation.arguments;
  app.option_defaults()->group(kCommon);
  app.add_flag("--json", invocation.output.json, "Print one JSON object, on failure too");
  app.add_flag("-q,--quiet", invocation.output.quiet, "Print only answers and errors");
  app.add_flag("-v,--verbose", invocation.verbose, "Print each step, and CRIU's log if it fails");
  add_path(app, "--trace", invocation.trace, "Write a trace that opens in Perfetto");
  add_parsed(app, "--metrics-file", arguments.metrics_file, parse_path_without_lures,
             kPathWithoutLures, "Count the result in this file, for Prometheus")
      ->type_name("PATH");
  add_parsed(
      app, "--threads", arguments.threads,
      [](const std::string& text) { return parse_between(text, 1U, 256U); }, "between 1 and 256",
      "Codec threads (default: the usable cores, up to 32)")
      ->type_name("N");
  add_parsed(app, "--host-mem", arguments.host_memory, parse_size, "a size, such as 512M or 1.5GiB",
             "Memory for a spool and for reading ahead (default: what can be spared)")
      ->type_name("SIZE");
  add_path(app, "--spool", arguments.spool,
           "Where a snapshot waits on its way (default: /dev/shm, or /var/tmp)");
  // The choices are in the order of their enums.
  add_choice(app, "--compress", arguments.compression, "auto|always|never",
             "auto compresses as much as makes the command faster");
  add_choice(app, "--engine", arguments.pause.engine, "auto|stream|driver|device",
             "auto takes the fastest that suits the job and the driver");
  add_choice(app, "--io", arguments.io, "auto|uring|sync", "auto uses io_uring where it helps");
  add_parsed(app, "--lock-timeout", arguments.pause.lock_timeout, parse_timeout, kDuration,
             "How long GPU work may take to finish (default: 30s; 0 is no limit)")
      ->type_name("DURATION");
  add_parsed(app, "--wait-gpu", arguments.pause.wait_for_gpu, parse_timeout, kDuration,
             "How long to wait for free GPU memory (default: 0)")
      ->type_name("DURATION");
  Credentials& credentials = arguments.credentials;
  // Not resolved: it may be a pipe of the shell's, or a link that follows a rotating secret.
  const auto absolute = [](const std::string& text) {
    return text.empty() ? std::nullopt : std::optional(std::filesystem::absolute(text));
  };
  add_parsed(app, "--key-file", credentials.key_file, absolute, "a path",
             "The key that both nodes have (default: $CKPT_KEY_FILE)")
      ->type_name("PATH");
  add_parsed(app, "--encrypt-key", arguments.encrypt_key_file, absolute, "a path",
             "Encrypt snapshots with this key, and read no others (default: $CKPT_ENCRYPT_KEY)")
      ->type_name("PATH");
  app.add_flag("--insecure", credentials.insecure,
               "Talk to other nodes in plain text, with no key");
  add_parsed(app, "--peer-timeout", arguments.peer_timeout, parse_timeout, kDuration,
             "How long to go on trying a broken link or a failing bucket (default: 60s)")
      ->type_name("DURATION");
  const auto allow = [&](const std::vector<std::string>& texts) {
    // A script may name one that only a later release knows.
    for (const std::string& text : texts) {
      if (const auto id = parse_error_id(trimmed(text))) arguments.allowed.push_back(*id);
    }
  };
  app.add_option_function<std::vector<std::string>>(
         "--allow", allow, "Accept the difference that a blocker with this id names; repeatable")
      ->type_name("ID")
      ->delimiter(',')
      ->allow_extra_args(false);
  app.add_option("--before", invocation.hooks.before,
                 "A shell command to run first; if it fails, so does ckpt")
      ->type_name("COMMAND");
  app.add_option("--after", invocation.hooks.after,
                 "A shell command to run last, after a failure too")
      ->type_name("COMMAND");
  const auto as_given = [](const std::string& text) { return std::optional<Path>(text); };
  add_parsed(app, "--criu", arguments.criu, as_given, "",
             "The CRIU program (default: $CKPT_CRIU, or the one installed with ckpt)")
      ->type_name("PATH");
}

CLI::Option* add_parameter(CLI::App& app, const Parameter& parameter, Arguments& arguments) {
  if (const auto* flag = std::get_if<0>(&parameter.target)) {
    return app.add_flag(parameter.name, arguments.**flag, parameter.help);
  }
  if (const auto* pid = std::get_if<1>(&parameter.target)) {
    const auto parse = [](const std::string& text) {
      return parse_between<pid_t>(text, 1, std::numeric_limits<pid_t>::max());
    };
    return add_parsed(app, parameter.name, arguments.**pid, parse, "a PID", parameter.help)
        ->type_name("PID");
  }
  if (const auto* list = std::get_if<3>(&parameter.target)) {
    return add_parsed(app, parameter.name, arguments.**list, parse_list, "a list", parameter.help)
        ->type_name("ID,...");
  }
  if (const auto* location = std::get_if<4>(&parameter.target)) {
    return add_parsed(app, parameter.name, arguments.**location, parse_location,
                      "a directory, tcp://HOST:PORT/NAME, -, or s3://BUCKET/NAME with a NAME of up "
                      "to 900 bytes of UTF-8 and no empty, . or .. part",
                      parameter.help)
        ->type_name("LOCATION");
  }
  if (const auto* address = std::get_if<5>(&parameter.target)) {
    return add_parsed(app, parameter.name, arguments.**address, parse_host_and_port, "ADDRESS:PORT",
                      parameter.help)
        ->type_name("ADDRESS:PORT");
  }
  if (const auto* duration = std::get_if<6>(&parameter.target)) {
    const auto parse = [](const std::string& text) { return parse_duration(text, kLongestSpan); };
    return add_parsed(app, parameter.name, arguments.**duration, parse, kDuration, parameter.help)
        ->type_name("DURATION");
  }
  if (const auto* count = std::get_if<7>(&parameter.target)) {
    const auto parse = [](const std::string& text) { return parse_between(text, 0U, UINT_MAX); };
    return add_parsed(app, parameter.name, arguments.**count, parse, "a number", parameter.help)
        ->type_name("N");
  }
  if (const auto* paths = std::get_if<8>(&parameter.target)) {
    const auto take = [&all = arguments.**paths](const Path& path) { all.push_back(path); };
    return add_repeatable(app, parameter, take, parse_path_without_lures, kPathWithoutLures)
        ->type_name("PATH");
  }
  if (const auto* pairs = std::get_if<9>(&parameter.target)) {
    const auto take = [&all = arguments.**pairs](const KeyValue& pair) {
      std::erase_if(all, [&](const KeyValue& earlier) { return earlier.key == pair.key; });
      all.push_back(pair);
    };
    return add_repeatable(app, parameter, take, parse_key_value,
                          "KEY=VALUE, with a key of up to 63 letters, digits and _./- and a value "
                          "of one line of UTF-8")
        ->type_name("KEY=VALUE");
  }
  if (const auto* signal = std::get_if<10>(&parameter.target)) {
    return add_parsed(app, parameter.name, arguments.**signal, parse_signal,
                      "a signal that a job can handle, such as USR1", parameter.help)
        ->type_name("NAME");
  }
  return add_path(app, parameter.name, arguments.*std::get<2>(parameter.target), parameter.help);
}

// Not by CLI11, which would let a variable override the option through another command's.
void apply_environment(Invocation& invocation) {
  std::optional<Path>& key_file = invocation.arguments.credentials.key_file;
  if (const Path path = setting("CKPT_KEY_FILE"); !key_file && !path.empty())
    key_file = std::filesystem::absolute(path);
  std::optional<Path>& encrypt_key_file = invocation.arguments.encrypt_key_file;
  // `keygen` may be about to make it.
  if (invocation.command.name != std::string_view("keygen")) {
    if (!encrypt_key_file) encrypt_key_file = encryption_key_of_environment();
    invocation.arguments.encrypt_key = key_in(encrypt_key_file.value_or(""));
  }
  std::optional<Path>& criu = invocation.arguments.criu;
  if (const Path path = setting("CKPT_CRIU"); !criu && !path.empty()) criu = path;
  invocation.arguments.visible_gpus = parse_visible_gpus(std::getenv("CUDA_VISIBLE_DEVICES"));
}

}  // namespace

std::optional<Invocation> parse_command_line(std::span<char*> words) {
  CLI::App app("Snapshots a running CUDA job, and brings it back.", "ckpt");
  app.set_version_flag("--version", fmt::format("ckpt {} (format {}, protocol {})", CKPT_VERSION,
                                                kFormatVersion, kProtocolVersion));
  app.require_subcommand(1);

  Invocation invocation;
  const std::vector<Command> commands = {
      save_command(),   restore_command(), suspend_command(), resume_command(),
      status_command(), recover_command(), check_command(),   inspect_command(),
      verify_command(), copy_command(),    migrate_command(), serve_command(),
      keygen_command(), list_command(),    delete_command(),  prune_command()};
  for (const Command& command : commands) {
    CLI::App& parser = *app.add_subcommand(command.name, command.help);
    parser.footer(fmt::format("Example:\n  {}", command.example));
    for (const Parameter& parameter : command.parameters) {
      CLI::Option* option = add_parameter(parser, parameter, invocation.arguments);
      option->required(parameter.need == Parameter::Need::kRequired);
      if (parameter.need == Parameter::Need::kInternal) option->group("");
    }
    add_common_options(parser, invocation);
    parser.callback([&] { invocation.command = command; });
  }

  app.add_subcommand("run", "Run a command with io_uring off, so that it can be saved");

  try {
    app.parse(static_cast<int>(words.size()), words.data());
  } catch (const CLI::ParseError& error) {
    if (error.get_exit_code() == 0) {
      app.exit(error);
      return std::nullopt;
    }
    if (app.get_subcommands().empty() || app.get_subcommands()[0]->get_name() != words[1]) {
      throw Error(
          Outcome::kUsage,
          words.size() > 1 ? fmt::format("\"{}\" is not a command", words[1]) : "no command given",
          "The command comes first, and options after it. See `ckpt --help`.");
    }
    throw Error(Outcome::kUsage, error.what(),
                fmt::format("See `ckpt {} --help`.", app.get_subcommands()[0]->get_name()));
  }
  invocation.output.to_standard_error =
      invocation.command.kind == Command::Kind::kTouches && invocation.arguments.writes_to_pipe();
  apply_environment(invocation);
  check_option_values(invocation.arguments);

  return invocation;
}

}  // namespace ckpt
