#include "tools/service/request.h"

#include <fmt/core.h>

#include "core/base/log.h"
#include "core/base/ranges.h"
#include "core/resources/identity/identity.h"

namespace ckpt::service {
namespace {

std::size_t bytes_in(const std::vector<KeyValue>& pairs) {
  return sum_of(pairs,
                [](const KeyValue& pair) { return pair.key.size() + pair.value.size() + 2; });
}

void require(bool condition, const std::string& problem, const char* remedy) {
  if (!condition) throw Error(Outcome::kUsage, problem, remedy);
}

void check_labels(const std::vector<KeyValue>& labels) {
  require(labels.size() <= kLabelsMax && bytes_in(labels) <= kLabelBytesMax,
          fmt::format("a snapshot can have {} labels, of {} together", kLabelsMax,
                      format_size(kLabelBytesMax)),
          "Give fewer or shorter ones.");
}

void check_identity(const NewIdentity& identity) {
  require(bytes_in(identity.values) <= kValueBytesMax,
          "the values of --set exceed " + format_size(kValueBytesMax),
          "Pass the path of a file instead.");
  for (const KeyValue& pair : identity.values) {
    require(!pair.key.starts_with(kOwnKeyPrefix),
            fmt::format("keys like {} are ckpt's own", pair.key), "Choose another.");
  }
  require(identity.signal.number == 0 || is_notice(identity.signal.number),
          fmt::format("a job cannot handle signal {}", identity.signal.number),
          "Give one such as USR1.");
}

void check_options(const auto& /*verb*/) {}
void check_options(const List& verb) { check_labels(verb.labels); }
void check_options(const Prune& verb) { check_labels(verb.labels); }
void check_options(const RestoreJob& verb) { check_identity(verb.identity); }
void check_options(const Check& verb) { check_identity(verb.restore.identity); }

void check_options(const MigrateJob& verb) {
  check_identity(verb.restore.identity);
  require(verb.to.is_bare_peer(), "a job migrates to a node, and not to a snapshot",
          "Give --to tcp://HOST:PORT.");
}

void check_options(const SuspendJob& verb) {
  require(!verb.directory || !verb.keep_buffer, "--keep-buffer keeps RAM, and --to uses none",
          "Give only one of them.");
}

void check_options(const SaveJob& verb) {
  using enum Location::Kind;
  check_labels(verb.labels);
  const Location::Kind kind = verb.to.kind;
  if (verb.round) {
    require(verb.round->keep > 0, "a series must keep at least one snapshot",
            "Give --keep 1 or more.");
    require(kind != kPipe && (kind == kDirectory || !verb.to.name.empty()),
            "a series needs a directory, or a name on a server or in a bucket",
            "Give --to DIR, tcp://HOST:PORT/NAME or s3://BUCKET/NAME.");
  }
  require(!verb.stop || kind != kPipe,
          "--stop needs a durable snapshot, and a pipe cannot confirm one",
          "Save without --stop, and end the job once you have stored the stream.");
  require(!verb.parent || kind == kPeer || kind == kPipe || verb.parent->kind == kind,
          "a snapshot and its parent must be in the same kind of place",
          "Give two directories, or two s3:// locations.");
  require(!verb.capture.keep_connections || verb.stop,
          "--keep-connections is for a job that is ended",
          "Add --stop, or leave it out: a job that runs on keeps its connections.");
}

}  // namespace

const char* Request::name() const {
  return std::visit([]<typename V>(const V&) { return V::kName; }, verb);
}

std::optional<pid_t> Request::pid() const {
  const auto pid_of = [](const auto& one) -> std::optional<pid_t> {
    if constexpr (requires { one.pid; }) {
      if (one.pid != 0) return one.pid;
    }
    return std::nullopt;
  };
  return std::visit(pid_of, verb);
}

bool Request::writes_to_pipe() const {
  const auto* save = std::get_if<SaveJob>(&verb);
  const auto* copy = std::get_if<Copy>(&verb);
  return (save != nullptr && save->to.kind == Location::Kind::kPipe) ||
         (copy != nullptr && copy->to.kind == Location::Kind::kPipe);
}

void Request::apply_environment() {
  std::optional<Path>& key_file = settings.credentials.key_file;
  if (const Path path = setting("CKPT_KEY_FILE"); !key_file && !path.empty())
    key_file = std::filesystem::absolute(path);
  // `keygen` may be about to make it.
  if (!is<Keygen>()) {
    if (!settings.encrypt_key_file) settings.encrypt_key_file = encryption_key_of_environment();
    settings.encrypt_key = key_in(settings.encrypt_key_file.value_or(""));
  }
  if (const Path path = setting("CKPT_CRIU"); !settings.criu && !path.empty()) settings.criu = path;
  if (const Path path = setting("CKPT_CACHE_SNAPSHOTS"); !settings.cache && !path.empty())
    settings.cache = std::filesystem::absolute(path);
  if (const std::string size = setting("CKPT_CACHE_SIZE"); !settings.cache_bytes && !size.empty()) {
    settings.cache_bytes = parse_size(size);
    if (!settings.cache_bytes) {
      throw Error(Outcome::kUsage, fmt::format("CKPT_CACHE_SIZE is \"{}\"", printable(size)),
                  "Give a size, such as 200GiB.");
    }
  }
  if (!settings.visible_gpus)
    settings.visible_gpus = parse_visible_gpus(std::getenv("CUDA_VISIBLE_DEVICES"));
}

void Request::validate() const {
  std::visit([](const auto& one) { check_options(one); }, verb);
}

}  // namespace ckpt::service
