#include "core/policy/arbiter/arbiter_server.h"

#include <fmt/core.h>
#include <poll.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>

#include "core/os/unix_socket.h"
#include "core/tracker/message.h"
#include "core/tracker/parking/meeting.h"

namespace ckpt {
namespace {

using namespace std::chrono_literals;
using ReportKind = parking::Report::Kind;

// These two keep one user from taking all the arbiter's descriptors, or all its time.
constexpr std::ptrdiff_t kClientsPerUserMax = 1024;
constexpr int kMessagesAtOnce = 256;
constexpr Clock::duration kLinger = 2s;
constexpr Clock::duration kLookInterval = 250ms;

LockFile lock_for(const Path& socket) {
  if (::mkdir(socket.parent_path().c_str(), 0755) == 0) ::chmod(socket.parent_path().c_str(), 0755);
  std::optional<LockFile> lock = LockFile::try_acquire(socket.string() + ".lock");
  if (lock) return std::move(*lock);
  throw Error(Outcome::kRefused, fmt::format("an arbiter is already at {}", socket.string()),
              "Use that one, or give another --socket.", ErrorId::kInUse);
}

}  // namespace

ArbiterServer::ArbiterServer(const Path& socket, Scope scope, Count count)
    : socket_(std::filesystem::absolute(socket)),
      scope_(scope),
      count_(std::move(count)),
      lock_(lock_for(socket_)) {
  if (std::error_code missing; std::filesystem::is_socket(socket_, missing))
    ::unlink(socket_.c_str());
  listener_ = listen_in(socket_.parent_path(), socket_.filename(), SOCK_SEQPACKET | SOCK_NONBLOCK);
  ::chmod(socket_.c_str(), scope == Scope::kHost ? 0666 : 0600);
}

ArbiterServer::~ArbiterServer() { ::unlink(socket_.c_str()); }

void ArbiterServer::run(const Cancellation& cancellation) {
  while (!cancellation.is_requested() && is_needed()) {
    std::vector<pollfd> waits = {{listener_.get(), POLLIN, 0}};
    for (const Client& client : clients_) waits.push_back({client.link->socket(), POLLIN, 0});
    ::poll(waits.data(), waits.size(), arbiter_.has_work() ? 2 : 50);
    accept_clients();
    for (Client& client : clients_) listen_to(client);
    answer_questions();
    std::erase_if(clients_, [](const Client& client) { return client.link->is_gone(); });
    if (!arbiter_.has_turns()) flush_counts();
    if (Clock::now() < next_reassurance_) continue;
    next_reassurance_ = Clock::now() + 1s;
    for (const Client& client : clients_) client.link->reassure();
  }
  flush_counts();
}

void ArbiterServer::accept_clients() {
  for (int count = 0; count < kMessagesAtOnce; ++count) {
    UniqueFd socket(::accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
    if (!socket) return;
    auto link = std::make_shared<TenantLink>(std::move(socket));
    const auto user_of = [](const Client& client) { return client.link->user(); };
    if (std::ranges::count(clients_, link->user(), user_of) < kClientsPerUserMax)
      clients_.push_back({std::move(link)});
  }
}

void ArbiterServer::listen_to(Client& client) {
  TenantLink& link = *client.link;
  for (int count = 0; count < kMessagesAtOnce && link.receive(Clock::now()); ++count) {
    if (client.is_admitted) {
      count_wakes(client);
      continue;
    }
    const ReportKind kind = link.report().kind;
    // A claim goes before every job.
    const bool may_claim = link.user() == 0 || link.user() == ::geteuid();
    if (kind == ReportKind::kTenant || (kind == ReportKind::kClaim && may_claim)) {
      client = {client.link, true, false, link.condition().wakes, link.condition().wake_ns};
      arbiter_.admit(client.link, Clock::now());
    } else if (kind == ReportKind::kQuestion) {
      client.has_question = true;
    } else if (kind == ReportKind::kList) {
      list_for(link);
    } else if (kind == ReportKind::kExpect) {
      if (scope_ == Scope::kUser) expected_.push_back(link.process());
      link.send({});
    } else {
      link.send({parking::Order::Kind::kRefuse});
    }
  }
}

// An answer must take in every report that was sent before its question.
void ArbiterServer::answer_questions() {
  std::vector<std::shared_ptr<TenantLink>> askers;
  for (Client& client : clients_) {
    if (std::exchange(client.has_question, false)) askers.push_back(client.link);
  }
  for (Client& client : clients_) {
    if (client.is_admitted && !askers.empty()) listen_to(client);
  }
  arbiter_.advance(Clock::now());
  for (const auto& asker : askers)
    tracker::send_message(asker->socket(), arbiter_.neighbours_of(*asker, Clock::now()));
}

void ArbiterServer::list_for(const TenantLink& asker) const {
  for (const Client& client : clients_) {
    const TenantLink& link = *client.link;
    if (client.is_admitted && link.report().kind == ReportKind::kTenant &&
        link.process().pid != 0 && (asker.user() == 0 || asker.user() == link.user())) {
      tracker::send_message(asker.socket(), parking::Listed{link.process().pid, link.condition()});
    }
  }
  tracker::send_message(asker.socket(), parking::Listed());
}

void ArbiterServer::count_wakes(Client& client) {
  const parking::Condition& condition = client.link->condition();
  if (std::exchange(client.wakes, condition.wakes) == condition.wakes) return;
  const std::uint64_t before = std::exchange(client.wake_ns, condition.wake_ns);
  uncounted_wakes_.emplace_back(
      client.link->user(), static_cast<double>(minus_or_zero(condition.wake_ns, before)) / 1e9);
}

void ArbiterServer::flush_counts() {
  if (uncounted_wakes_.empty()) return;
  count_([&](Metrics& metrics) {
    for (const auto& [user, seconds] : uncounted_wakes_)
      metrics.observe("ckpt_wake_seconds", {{"uid", std::to_string(user)}}, seconds);
  });
  uncounted_wakes_.clear();
}

bool ArbiterServer::is_needed() {
  const Clock::time_point now = Clock::now();
  if (scope_ == Scope::kHost || now < next_look_) return true;
  next_look_ = now + kLookInterval;
  std::erase_if(expected_, [](ProcessId id) { return !is_alive(id); });
  if (!clients_.empty() || !expected_.empty()) last_needed_ = now;
  // Without its socket nobody could find it, and a second one would start.
  return now < last_needed_ + kLinger && ::access(socket_.c_str(), F_OK) == 0 &&
         !UniqueFd(parking::Meeting(::geteuid(), std::getenv).connect_to_host());
}

}  // namespace ckpt
