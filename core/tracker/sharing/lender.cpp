#include "core/tracker/sharing/lender.h"

#include <fcntl.h>
#include <sys/epoll.h>

#include "core/tracker/message.h"
#include "core/tracker/tracker.h"

namespace ckpt::tracker {
namespace {

constexpr int kSocketType = SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK;

bool add_to(const Descriptor& epoll, int socket, std::uint32_t events) {
  epoll_event wanted{events, {.fd = socket}};
  return ::epoll_ctl(epoll.get(), EPOLL_CTL_ADD, socket, &wanted) == 0;
}

}  // namespace

Failure Lender::start() {
  const LenderAddress address(tracker_.partners.own_id());
  listener_ = Descriptor(::socket(AF_UNIX, kSocketType, 0));
  events_ = Descriptor(::epoll_create1(EPOLL_CLOEXEC));
  const int listener = listener_.get();
  is_running_ = ::bind(listener, address.get(), address.size) == 0 &&
                ::listen(listener, SOMAXCONN) == 0 && add_to(events_, listener, EPOLLIN) &&
                thread_.start<&Lender::run>(this, {});
  if (is_running_) return {};
  listener_.close();
  events_.close();
  return {kOperatingSystem};
}

Failure Lender::sign(Ticket& ticket) {
  ticket.lender = tracker_.partners.own_id();
  return is_running_ ? Failure() : start();
}

Lender::Claim* Lender::watch(Descriptor socket, std::uint32_t events) {
  const int fd = socket.get();
  if (!add_to(events_, fd, events)) return nullptr;
  return &claims_.emplace(fd, Claim{std::move(socket)}).first->second;
}

Failure Lender::make_descriptor(int* fd, Handle handle) {
  Ticket ticket{Ticket::kAllocation, 0, handle};
  CKPT_TRY(sign(ticket));
  std::array<int, 2> ends{};
  if (::socketpair(AF_UNIX, kSocketType, 0, ends.data()) != 0) return {kOperatingSystem};
  Descriptor ours(ends[0]);
  Claim* claim = send_message(ours.get(), ticket) ? watch(std::move(ours), 0) : nullptr;
  if (claim == nullptr) {
    ::close(ends[1]);
    return {kOperatingSystem};
  }
  claim->handles.insert(handle);
  Allocation& allocation = *tracker_.allocations.find(handle);
  allocation.is_offered = true;
  ++allocation.claims;
  ::fcntl(*fd = ends[1], F_SETFD, 0);
  return {};
}

void Lender::run() {
  ::pthread_setname_np(::pthread_self(), "ckpt-lender");
  for (;;) {
    epoll_event event{};
    if (::epoll_wait(events_.get(), &event, 1, -1) < 0 && errno != EINTR) return;
    if (event.events == 0) continue;
    // As one of the job's own calls, so that nothing changes during a pause. What it lends is
    // never parked.
    const Gate::Passage passage(tracker_.gate, Gate::Traffic::kQuiet);
    const RelaxedCapture relaxed;
    std::unique_lock lock(tracker_.mutex);
    const int socket = event.data.fd;
    if (socket == listener_.get()) {
      if (accept()) continue;
      lock.unlock();
      ::usleep(10'000);
    } else if (!answer(claims_.find(socket)->second)) {
      end(socket);
    }
  }
}

// Anyone can reach an abstract socket.
bool Lender::accept() {
  Descriptor socket(::accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
  if (socket.get() < 0) return false;
  const uid_t user = peer_of(socket.get()).uid;
  if (user == 0 || user == ::geteuid()) watch(std::move(socket), EPOLLIN);
  return true;
}

Failure Lender::lend(Claim& claim, const LoanRequest& request, int* fd) {
  Allocation* allocation = tracker_.allocations.find(request.handle);
  if (allocation == nullptr || !allocation->is_offered) return {kInvalidHandle};
  if (claim.partner == nullptr)
    claim.partner = tracker_.partners.add({request.borrower, peer_of(claim.socket.get()).pid});
  if (claim.partner == nullptr) return {kOutOfMemory};
  tracker_.gpus.enter_any();
  CKPT_TRY(allocation->export_to(fd));
  claim.handles.insert(request.handle);
  ++allocation->claims;
  return {};
}

// False if the other end has gone.
bool Lender::answer(Claim& claim) {
  LoanRequest request;
  std::vector<Descriptor> unwanted;
  errno = 0;
  if (!receive_message(claim.socket.get(), request, unwanted)) return errno == EAGAIN;
  if (request.kind == LoanRequest::kGiveBack) {
    if (claim.handles.extract(request.handle)) tracker_.allocations.end_claim(request.handle);
    return true;
  }
  int fd = request.kind == LoanRequest::kEventTable ? tracker_.events.own_table() : -1;
  Failure failure{fd < 0 ? kInvalidHandle : 0};
  const bool is_loan = request.kind == LoanRequest::kBorrow && request.borrower != 0;
  if (is_loan) failure = lend(claim, request, &fd);
  const Descriptor exported(is_loan ? fd : -1);
  const std::span<const int> descriptors(&fd, failure ? 0 : 1);
  // The kernel limits the descriptors in flight, and the earlier loans must outlast that.
  return send_message(claim.socket.get(), LoanAnswer{failure.code}, descriptors) ||
         send_message(claim.socket.get(), LoanAnswer{kOperatingSystem});
}

void Lender::end(int socket) {
  const auto entry = claims_.extract(socket);
  // A child that is between fork and exec has the socket too, so closing it is not enough.
  ::epoll_ctl(events_.get(), EPOLL_CTL_DEL, socket, nullptr);
  for (const Handle handle : entry.mapped().handles) tracker_.allocations.end_claim(handle);
  if (Partner* partner = entry.mapped().partner) *partner = {};
}

std::optional<Ticket> ticket_in(int fd) {
  Ticket ticket;
  const bool is_ticket = ::recv(fd, &ticket, sizeof ticket, MSG_PEEK | MSG_DONTWAIT) ==
                             static_cast<ssize_t>(sizeof ticket) &&
                         ticket.kind == Ticket::kAllocation;
  return is_ticket ? std::optional(ticket) : std::nullopt;
}

}  // namespace ckpt::tracker
