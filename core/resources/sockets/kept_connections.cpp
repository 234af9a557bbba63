#include "core/resources/sockets/kept_connections.h"

#include <fmt/core.h>
#include <netinet/in.h>
#include <sys/prctl.h>
#include <sys/socket.h>

#include <csignal>
#include <thread>

#include "core/base/log.h"
#include "core/format/json_fields.h"
#include "core/os/shelter.h"
#include "core/os/state_directory.h"
#include "core/os/subprocess.h"
#include "core/os/unix_socket.h"

namespace ckpt {

template <typename Visit>
void fields(KeptConnections::Connection& connection, Visit visit) {
  visit("pid", connection.pid);
  visit("fd", connection.fd);
  visit("reuses_address", connection.reuses_address);
}

namespace {

constexpr const char* kRecordVariable = "CKPT_KEEPER_RECORD";
constexpr const char* kUntilVariable = "CKPT_KEEPER_UNTIL";
constexpr int kFirstSocket = 3;

// In the state directory. Later releases read it.
struct Record {
  ProcessId keeper;
  std::uint64_t until = 0;
  std::vector<KeptConnections::Connection> connections;  // as the keeper has them, in order
};

template <typename Visit>
void fields(Record& record, Visit visit) {
  visit("keeper", record.keeper);
  visit("until", record.until);
  visit("connections", record.connections);
}

void set_reuse_of_address(const UniqueFd& socket, bool reuses) {
  const int value = reuses ? 1 : 0;
  ::setsockopt(socket.get(), SOL_SOCKET, SO_REUSEADDR, &value, sizeof value);
}

// Also one that is being opened, or that has been reset and still has unread bytes.
bool leads_outside(const JobSocket& socket) {
  return socket.protocol == IPPROTO_TCP && socket.near.type == SOCK_STREAM &&
         socket.near.port != 0 && !socket.is_listening && !socket.is_inner;
}

}  // namespace

KeptConnections::KeptConnections(const std::string& snapshot_id)
    : record_(state_directory() / (to_hex(hash_of(text_bytes(snapshot_id))) + ".connections")) {}

KeptConnections::KeptConnections(const std::string& snapshot_id, const JobSockets& sockets)
    : KeptConnections(snapshot_id) {
  for (const JobSocket& socket : sockets.all) {
    if (!leads_outside(socket)) continue;
    if (!sockets_.emplace_back(copy_descriptor(socket.pid, socket.fd)))
      throw os_error(fmt::format("keep a connection of process {}", socket.pid), errno);
    connections_.push_back({inner_id(socket.pid), socket.fd});
  }
}

std::optional<KeptConnections> KeptConnections::take(const std::string& snapshot_id) {
  KeptConnections kept(snapshot_id);
  const std::optional<std::string> text = read_text(kept.record_);
  if (!text) return std::nullopt;
  auto record = parse_as<Record>(*text);
  int error_number = 0;
  for (std::size_t i = 0; i < record.connections.size() && error_number == 0; ++i) {
    const int fd = kFirstSocket + static_cast<int>(i);
    if (!kept.sockets_.emplace_back(copy_descriptor(record.keeper.pid, fd))) error_number = errno;
  }
  // Asked last, so that the descriptors cannot be those of another process with its PID.
  const bool has_keeper = is_viable(record.keeper);
  if (has_keeper && error_number != 0)
    throw os_error("take the job's connections from their keeper", error_number);
  // Of two restores, only one can remove it.
  if (!std::filesystem::remove(kept.record_) || !has_keeper) return std::nullopt;
  send_signal(record.keeper, SIGKILL);
  kept.until_ = record.until;
  kept.connections_ = std::move(record.connections);
  return kept;
}

void KeptConnections::keep_for(Duration lifetime) {
  until_ = wall_time() + static_cast<std::uint64_t>(std::chrono::nanoseconds(lifetime).count());
  for (std::size_t i = 0; i < count(); ++i) {
    connections_[i].reuses_address = option_of(sockets_[i].get(), SO_REUSEADDR) != 0;
    // Or an accepted connection would keep the job from listening at its port again.
    set_reuse_of_address(sockets_[i], true);
  }
  start_keeper();
}

void KeptConnections::start_keeper() {
  if (sockets_.empty()) return;
  Subprocess::Options options{
      .command = {own_program()},
      .environment = {fmt::format("{}={}", kRecordVariable, record_.native()),
                      fmt::format("{}={}", kUntilVariable, until_)},
      .directory = "/",
      .own_session = true};
  int number = kFirstSocket;
  for (const UniqueFd& socket : sockets_) options.descriptors[number++] = socket.get();
  Subprocess keeper(options);
  // The job has ended, so the keeper need only last as long as the system's first process.
  Shelter(1).take_in(keeper.pid());
  const Record record{status_or_blank(keeper.pid()).id, until_, connections_};
  replace_text(record_, to_json_value(record).dump());
  keeper.disown();
  sockets_.clear();
}

void KeptConnections::add_to(StandIns& stand_ins) const {
  for (std::size_t i = 0; i < count(); ++i)
    stand_ins.by_descriptor.push_back({connections_[i].pid, connections_[i].fd, sockets_[i].get()});
}

void KeptConnections::give_to_job() {
  for (std::size_t i = 0; i < count(); ++i)
    set_reuse_of_address(sockets_[i], connections_[i].reuses_address);
  sockets_.clear();
}

void KeptConnections::put_back() noexcept {
  try {
    start_keeper();
  } catch (const std::exception& error) {
    log::note(fmt::format("the job's connections to the outside are closed: {}", error.what()));
  }
}

std::optional<int> run_as_keeper() {
  const std::string record = setting(kRecordVariable);
  if (record.empty()) return std::nullopt;
  ::prctl(PR_SET_NAME, "ckpt-keeper");
  const std::uint64_t until = leading_number(setting(kUntilVariable)).value_or(0);
  std::this_thread::sleep_for(std::chrono::nanoseconds(minus_or_zero(until, wall_time())));
  ::unlink(record.c_str());
  return 0;
}

}  // namespace ckpt
