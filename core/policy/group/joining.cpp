#include "core/policy/group/joining.h"

#include <fmt/core.h>

#include "core/base/log.h"

namespace ckpt::group {
namespace {

constexpr Duration kFirstAskingInterval(50);
constexpr Duration kLongestAskingInterval = std::chrono::seconds(2);

class Applicant {
 public:
  using Ending = supervisor::Ending;

  explicit Applicant(const Node& node) : node_(node) {}

  std::variant<Joined, Ending> run(Clock::time_point deadline) {
    const Writer reader = Writer::here(node_.plan.lease_term, node_.plan.is_fresh);
    if (auto ending = obstacle(await(*node_.crew.check_host()))) return *ending;
    for (Duration interval = kFirstAskingInterval; Clock::now() < deadline;
         interval = std::min(2 * interval, kLongestAskingInterval)) {
      const supervisor::Done asked = await(*node_.crew.tend(reader, Inquiry()));
      if (auto ending = obstacle(asked)) return *ending;
      if (asked.prospects.is_finished && !node_.plan.is_fresh) return supervisor::was_finished();
      if (const std::optional<Invitation>& invitation = asked.prospects.invitation) {
        if (std::optional<Joined> joined = apply(*invitation)) return std::move(*joined);
      }
      // Only a node or a leader that is left from an earlier start may yet go away.
      if (hindrance_.id != ErrorId::kNodeSilent && hindrance_.id != ErrorId::kInUse) break;
      for (const Clock::time_point end = Clock::now() + interval; !call_ && Clock::now() < end;)
        listen({});
    }
    return Ending{.error = Error({hindrance_})};
  }

 private:
  void listen(const std::vector<int>& descriptors) {
    const std::optional<supervisor::Call> call = node_.bell.wait(kFirstAskingInterval, descriptors);
    if (!call_) call_ = call;
  }

  supervisor::Done await(supervisor::Task& task) {
    for (;; listen({})) {
      if (std::optional<supervisor::Done> done = task.poll()) return std::move(*done);
      if (call_) task.cancel();
    }
  }

  std::optional<Ending> obstacle(const supervisor::Done& done) const {
    if (call_) return supervisor::ending_before_job(*call_);
    return done.error ? std::optional(Ending{.error = done.error}) : std::nullopt;
  }

  // An invitation may be that of a leader that has died, until the next one has its lease.
  std::optional<Joined> apply(const Invitation& invitation) {
    const auto note_silence = [&](const std::string& cause) {
      hindrance_ = {0,
                    fmt::format("node 0 does not answer at port {} of {}: {}", invitation.port,
                                printable(invitation.address), cause),
                    "Check that it runs, and that no firewall closes that port; --node-port fixes "
                    "it. If it only starts late, raise --join-timeout.",
                    ErrorId::kNodeSilent};
      log::detail(hindrance_.message);
    };
    std::optional<Joined> joined;
    try {
      joined.emplace(Joined{{node_.network.call(invitation), node_.plan.lease_term}});
    } catch (const std::runtime_error& error) {
      note_silence(error.what());
      return std::nullopt;
    }
    Contact& leader = joined->leader;
    leader.send({.application = node_.membership.application});
    while ((joined->messages = leader.take()).empty() && !leader.loss() && !call_)
      listen({leader.descriptor()});
    if (joined->messages.empty()) {
      note_silence(leader.loss().value_or("it was not awaited"));
    } else if (const std::optional<Blocker>& refusal = joined->messages[0].refusal) {
      if (std::exchange(hindrance_, *refusal).message != refusal->message)
        log::note(refusal->message);
    } else if (!call_) {
      return joined;
    }
    return std::nullopt;
  }

  const Node& node_;
  std::optional<supervisor::Call> call_;
  Blocker hindrance_{0, "node 0 has not come to the series",
                     "Check that it runs, with the same --to, and that all nodes share that "
                     "location. If it only starts late, raise --join-timeout. Under srun, give "
                     "--nodes 1 to jobs that have nothing to do with each other.",
                     ErrorId::kNodeSilent};
};

}  // namespace

std::variant<Joined, supervisor::Ending> join(const Node& node, Clock::time_point deadline) {
  return Applicant(node).run(deadline);
}

}  // namespace ckpt::group
