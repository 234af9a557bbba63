// The tenant's thread: whom it listens to, and what it tells them.

#include "core/tracker/parking/tenant.h"

#include <poll.h>
#include <sys/eventfd.h>

#include "core/tracker/futex.h"
#include "core/tracker/message.h"
#include "core/tracker/parking/change.h"
#include "core/tracker/parking/settings.h"
#include "core/tracker/tracker.h"

namespace ckpt::tracker {
namespace {

using namespace std::chrono_literals;
using parking::Want;

// A process is idle once it has made no use of the GPU for this long, and its work has finished.
constexpr int kLookMs = 10;
constexpr int kParkedLookMs = 50;
constexpr std::chrono::milliseconds kLoanCountInterval(200);
// A call that is out of memory waits this long for an arbiter to appear.
constexpr std::chrono::seconds kArbiterPatience(10);
// Each round frees twice as much beyond what the call seems to need.
constexpr unsigned kRoundsMax = 12;
constexpr std::uint64_t kFirstSlackBytes = 16 * kMiB;
constexpr std::uint64_t kFirstGuessBytes = 128 * kMiB;

// The tenant measures in primary contexts, which a program need not use.
std::uint64_t free_in_own_context(int gpu) {
  const Gate::Passage passage(tracker().gate, Gate::Traffic::kQuiet);
  int current = 0;
  std::size_t free_bytes = 0;
  std::size_t total_bytes = 0;
  const bool is_known = !driver().current_gpu(&current) && current == gpu &&
                        !driver().memory_info(&free_bytes, &total_bytes);
  return is_known ? free_bytes : 0;
}

}  // namespace

Change::Change() {
  Tenant& tenant = tracker().tenant;
  ++tenant.changes_;
  if (share_settings().shares() && tenant.start())
    tenant.reporter_.update([&](parking::Condition& condition) { tenant.count_bytes(condition); });
}

Change::~Change() {
  Tenant& tenant = tracker().tenant;
  --tenant.changes_;
  tenant.reporter_.update([&](parking::Condition& condition) { tenant.count_bytes(condition); });
}

RoomRequest::RoomRequest(Tenant& tenant, Shortage shortage)
    : tenant_(tenant), alone_(tenant.asker_mutex_), shortage_(shortage) {
  if (shortage.gpu == Shortage::kCurrentGpu && driver().current_gpu(&shortage_.gpu))
    shortage_.gpu = 0;
}

RoomRequest::~RoomRequest() {
  tenant_.verdict_ = Tenant::kNone;
  tenant_.ring();
}

bool RoomRequest::ask() {
  if (static_cast<std::size_t>(shortage_.gpu) >= kGpusMax || rounds_ == kRoundsMax ||
      shortage_.bytes > kStreamBytesMax || !tenant_.start()) {
    return false;
  }
  tenant_.shortage_ = shortage_;
  tenant_.askers_free_bytes_ = free_in_own_context(shortage_.gpu);
  tenant_.round_ = rounds_++;
  tenant_.verdict_ = Tenant::kAsked;
  tenant_.ring();
  for (;;) {
    const Tenant::Verdict verdict = tenant_.verdict_;
    if (verdict >= Tenant::kGranted) return verdict == Tenant::kGranted;
    sleep_while(&tenant_.verdict_, verdict);
  }
}

bool Tenant::start() {
  const std::lock_guard lock(start_mutex_);
  if (bell_.get() >= 0) return true;
  bell_ = Descriptor(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  if (bell_.get() >= 0 && !thread_.start<&Tenant::run>(this, {})) bell_.close();
  return bell_.get() >= 0;
}

void Tenant::ring() const { ::eventfd_write(bell_.get(), 1); }

Failure Tenant::take_commander(Descriptor& theirs) {
  std::array<int, 2> ends{};
  if (!start() ||
      ::socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0, ends.data()) != 0) {
    return {kNoHostResources, "a thread and a socket"};
  }
  theirs = Descriptor(ends[1]);
  const Descriptor untaken(new_commander_.exchange(ends[0]));
  ring();
  return {};
}

void Tenant::run() {
  ::pthread_setname_np(::pthread_self(), "ckpt-tenant");
  adopt_this_thread();
  arbiter_seen_ = last_use_ = now();
  for (Time next_look{}, next_count{};;) {
    if (const int socket = new_commander_.exchange(-1); socket >= 0)
      reporter_.connect(Reporter::kCommander, Descriptor(socket));
    keep_in_touch();
    if (open_grant_ && (verdict_ != kGranted || now() > open_grant_->second))
      reporter_.answer(Reporter::kArbiter, std::exchange(open_grant_, {})->first, Answer::kDone);
    if (const std::unique_lock gpus = take_gpus()) {
      if (now() >= next_look) {
        next_look = now() + std::chrono::milliseconds(kLookMs);
        watch_work();
      }
      if (now() >= next_count && (tracker_.status.id != 0 || has_unmovable())) {
        next_count = now() + kLoanCountInterval;
        const std::lock_guard lock(tracker_.mutex);
        count_unmovable();
      }
      if (verdict_ == kAsked || want() != Want::kNothing) measure();
      look_after_itself();
    }
    report();

    std::array<pollfd, 3> waits = {{{reporter_.socket_of(Reporter::kArbiter), POLLIN, 0},
                                    {reporter_.socket_of(Reporter::kCommander), POLLIN, 0},
                                    {bell_.get(), POLLIN, 0}}};
    const bool is_watching = share_settings().shares() || waits[Reporter::kCommander].fd >= 0;
    const int patience = tracker_.gate.is_parked() ? kParkedLookMs : is_watching ? kLookMs : -1;
    ::poll(waits.data(), waits.size(), patience);
    eventfd_t rings = 0;
    if (waits[2].revents != 0) ::eventfd_read(bell_.get(), &rings);
    for (const Master master : {Reporter::kArbiter, Reporter::kCommander}) {
      if (waits[master].revents != 0) take_orders(master);
    }
  }
}

// A restored job finds its socket closed, and so gets here too. A paused one waits, since CRIU may
// be about to list its descriptors and its children.
void Tenant::keep_in_touch() {
  if (!share_settings().shares()) return;
  const bool is_connected = reporter_.socket_of(Reporter::kArbiter) >= 0;
  // An arbiter that is stopped counts as none.
  if (is_connected && want() != Want::kNothing) return;
  const std::unique_lock gpus = is_connected ? std::unique_lock<std::mutex>() : take_gpus();
  if (!gpus) {
    arbiter_seen_ = now();
    return;
  }
  const parking::Meeting& meeting = share_settings().meeting;
  if (Descriptor socket(meeting.connect()); socket.get() >= 0) {
    measure();
    report();
    return reporter_.connect(Reporter::kArbiter, std::move(socket));
  }
  const bool awaits_host = ::access(meeting.host_socket.data(), F_OK) == 0;
  if (now() < next_arbiter_start_ ||
      (awaits_host && now() < arbiter_seen_ + parking::kHostArbiterPatience))
    return;
  next_arbiter_start_ = now() + parking::kArbiterStartInterval;
  meeting.start_arbiter();
}

void Tenant::take_orders(Master master) {
  for (;;) {
    parking::Order order;
    std::vector<Descriptor> unwanted;
    errno = 0;
    if (!receive_message(reporter_.socket_of(master), order, unwanted, MSG_DONTWAIT)) break;
    if (master == Reporter::kArbiter) arbiter_seen_ = now();
    if (order.kind == parking::Order::Kind::kWait) continue;
    if (master == Reporter::kArbiter) open_grant_.reset();
    const Answer answer = obey(master, order);
    if (master == Reporter::kArbiter) arbiter_seen_ = now();
    reporter_.answer(master, order.number, answer);
    report();
  }
  if (errno == EAGAIN) return;
  reporter_.connect(master, Descriptor(-1));
  if (master == Reporter::kArbiter) open_grant_.reset();
}

void Tenant::look_after_itself() {
  // Otherwise it would take what the next arbiter is about to give to another.
  if (share_settings().shares() && now() < arbiter_seen_ + kArbiterPatience) return;
  if (verdict_ == kPending) give_verdict(kRefused);
  if (want() != Want::kWake) return;
  for (std::size_t gpu = 0; gpu < kGpusMax; ++gpu) {
    if (tracker_.gpus[gpu].context != nullptr &&
        free_bytes_[gpu] < tracker_.allocations.parked_bytes(gpu)) {
      return;
    }
  }
  wake(-1).ignore();
}

void Tenant::give_verdict(Verdict verdict) {
  if (Verdict pending = kPending; verdict_.compare_exchange_strong(pending, verdict))
    wake_all(&verdict_);
}

Want Tenant::want() const {
  if (is_held_ || is_paused_ || now() < next_wake_) return Want::kNothing;
  if (verdict_ == kPending) return Want::kRoom;
  const bool is_wanted = is_released_ || tracker_.gate.wanted_since() != Time(0);
  return tracker_.gate.is_parked() && is_wanted ? Want::kWake : Want::kNothing;
}

bool Tenant::has_unmovable() const {
  return std::ranges::any_of(unmovable_bytes_, [](const auto& bytes) { return bytes > 0; });
}

void Tenant::count_bytes(parking::Condition& condition) const {
  const Status& status = tracker_.status;
  condition.is_changing = changes_ > 0 ? 1 : 0;
  for (std::size_t gpu = 0; gpu < kGpusMax; ++gpu) {
    const GpuStatus& known = status.gpus[gpu];
    // A holder keeps it on the card.
    const std::uint64_t absent = status.place == Place::kHeld ? 0 : known.absent_bytes;
    parking::GpuShare& share = condition.gpus[gpu];
    share.movable_bytes = minus_or_zero(known.tracked_bytes, absent + unmovable_bytes_[gpu]);
    share.parked_bytes = tracker_.allocations.parked_bytes(gpu);
    if (known.uuid != parking::Uuid()) share.uuid = known.uuid;
  }
}

void Tenant::report() {
  const Want wanted = want();
  const bool shows_free = std::exchange(is_measured_, false) || wanted != Want::kNothing;
  reporter_.update([&](parking::Condition& condition) {
    condition.want = wanted;
    condition.is_parked = tracker_.gate.is_parked() ? 1 : 0;
    condition.is_held = is_held_ ? 1 : 0;
    condition.is_busy = is_busy_ ? 1 : 0;
    condition.is_paused = is_paused_ ? 1 : 0;
    condition.has_command = tracker_.status.is_busy;
    condition.is_stranded = is_stranded_ ? 1 : 0;
    condition.idle_ms = static_cast<std::uint64_t>((now() - last_use_) / 1ms);
    const unsigned failures = std::min(failed_wakes_ + (wanted == Want::kRoom ? round_ : 0), 8U);
    const bool is_guess = wanted == Want::kRoom && shortage_.bytes == 0;
    condition.slack_bytes = is_guess        ? kFirstGuessBytes << failures
                            : failures == 0 ? 0
                                            : kFirstSlackBytes << failures;
    condition.ram_bytes = tracker_.shelves.ram_bytes();
    condition.spilled_bytes = tracker_.shelves.spilled_bytes();
    condition.wakes = wakes_;
    condition.wake_ns = static_cast<std::uint64_t>(wake_time_.count());
    for (std::size_t gpu = 0; gpu < kGpusMax; ++gpu) {
      const bool is_short = wanted == Want::kRoom && std::cmp_equal(gpu, shortage_.gpu);
      condition.gpus[gpu] = {.uuid = uuids_[gpu],
                             .wanted_bytes = is_short ? wanted_bytes_ : 0,
                             .free_bytes = shows_free ? free_bytes_[gpu] : 0};
    }
    count_bytes(condition);
  });
}

}  // namespace ckpt::tracker
