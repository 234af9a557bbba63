#include "core/engine/parking/arbiter_client.h"

#include <unistd.h>

#include <csignal>

#include "core/engine/device/tracker_link.h"
#include "core/os/subprocess.h"
#include "core/tracker/message.h"
#include "core/tracker/parking/meeting.h"

namespace ckpt {
namespace {

// A neighbour that still runs may take some of the room before the job does.
constexpr int kClaimRounds = 3;
constexpr Duration kArbiterSilenceMax = std::chrono::seconds(10);
constexpr Duration kListPatience = std::chrono::seconds(2);

std::string home_of(pid_t pid) {
  const std::optional<TrackerLink> tracker = TrackerLink::find({status_or_blank(pid).id});
  return tracker ? tracker->home() : "";
}

// The job names only a directory, in which the arbiter must be its user's. Root must not speak
// for it to anyone else.
UniqueFd connect_for(pid_t pid) {
  const auto user = static_cast<uid_t>(keyed_number(proc_path(pid, "status"), "Uid").value_or(0));
  const std::string directory = proc_path(pid, "root").string() + home_of(pid);
  const auto look_up = [&](std::string_view name) {
    return name == parking::variable::kDirectory ? directory.c_str() : std::getenv(name.data());
  };
  return UniqueFd(parking::Meeting(user, look_up).connect());
}

template <typename Message>
std::optional<Message> next_message(int arbiter, Duration patience,
                                    const Cancellation& cancellation) {
  for (const auto deadline = Clock::now() + patience; !wait_readable(arbiter, kPollInterval);) {
    if (Clock::now() > deadline || cancellation.is_requested()) return std::nullopt;
  }
  Message message;
  std::vector<UniqueFd> unwanted;
  return tracker::receive_message(arbiter, message, unwanted) ? std::optional(message)
                                                              : std::nullopt;
}

parking::Condition wanting(const std::vector<GpuUse>& needs, const Inventory& inventory) {
  parking::Condition condition{.want = parking::Want::kRoom};
  std::size_t count = 0;
  for (const auto& [uuid, bytes] : totals_of(needs)) {
    const Gpu* gpu = inventory.find(uuid);
    if (gpu == nullptr || count == parking::kGpusMax) continue;
    condition.gpus.at(count++) = {
        .uuid = parse_uuid(uuid), .wanted_bytes = bytes, .free_bytes = gpu->free_bytes};
  }
  return condition;
}

}  // namespace

bool shares_gpus(pid_t pid) { return !home_of(pid).empty(); }

void end_arbiters_among(const std::vector<pid_t>& processes) {
  for (const pid_t pid : processes) {
    const ProcessId id = status_or_blank(pid).id;
    if (read_text(proc_path(pid, "comm")) != std::string(parking::kArbiterName) + "\n" ||
        !variable_of(pid, parking::variable::kArbiterOf)) {
      continue;
    }
    send_signal(id, SIGKILL);
    poll_until([&] { return !is_alive(id); }, "the job's arbiter to end", {}, Duration(1));
  }
}

UniqueFd claim_gpu_room(GpuHost& host, pid_t pid, const std::vector<GpuUse>& needs,
                        const Cancellation& cancellation) {
  using Kind = parking::Order::Kind;
  UniqueFd arbiter = shares_gpus(pid) ? connect_for(pid) : UniqueFd();
  parking::Report report{.kind = parking::Report::Kind::kClaim};
  bool is_granted = false;
  for (int rounds = 0; arbiter;) {
    const Inventory inventory = host.inventory();
    if (is_granted && (inventory.shortages(needs).empty() || ++rounds == kClaimRounds)) break;
    report.condition = wanting(needs, inventory);
    tracker::send_message(arbiter.get(), report);
    const auto order =
        next_message<parking::Order>(arbiter.get(), kArbiterSilenceMax, cancellation);
    if (!order || order->kind == Kind::kRefuse) return {};
    if (order->kind != Kind::kWait) report.order = order->number;
    is_granted = order->kind == Kind::kGrant;
  }
  // A grant that is not answered keeps the turn.
  return is_granted ? std::move(arbiter) : UniqueFd();
}

std::map<pid_t, parking::Condition> list_tenants() {
  std::map<pid_t, parking::Condition> tenants;
  const UniqueFd arbiter(parking::Meeting(::geteuid(), std::getenv).connect());
  if (!tracker::send_message(arbiter.get(), parking::Report{.kind = parking::Report::Kind::kList}))
    return tenants;
  while (const auto listed = next_message<parking::Listed>(arbiter.get(), kListPatience, {})) {
    if (listed->pid == 0) break;
    tenants[static_cast<pid_t>(listed->pid)] = listed->condition;
  }
  return tenants;
}

}  // namespace ckpt
