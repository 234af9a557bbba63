#include "core/job/group/council.h"

#include <fmt/core.h>

#include "core/base/log.h"
#include "core/base/wait.h"

namespace ckpt {

std::string node_name(unsigned rank, const std::vector<std::string>& addresses) {
  return fmt::format("node {} ({})", rank, addresses.at(rank));
}

std::string Council::meet(Step step, const std::string& text,
                          const std::function<Texts(const Texts&)>& decide) {
  const Texts texts = gather(step, text);
  return scatter(step, is_leader() && decide ? decide(texts) : Texts());
}

Council::Texts Council::gather(Step step, const std::string& text) {
  if (!is_leader()) {
    send({step, seat_.rank, text});
    return {};
  }
  const Traced traced(context_.monitor().trace(), Stage::kSteps, "wait for the other nodes");
  const Clock::time_point start = Clock::now();
  while (std::ranges::count(heard_, false, &std::optional<Memo>::has_value) > 1) {
    Memo memo = next(step, start);
    heard_.at(memo.rank) = std::move(memo);
  }
  Texts texts = {text};
  for (std::optional<Memo>& memo : std::span(heard_).subspan(1)) {
    if (memo->step != step) throw std::logic_error("the nodes are out of step");
    texts.push_back(std::exchange(memo, std::nullopt)->text);
  }
  return texts;
}

std::string Council::scatter(Step step, const Texts& texts) {
  if (!is_leader()) {
    const Traced traced(context_.monitor().trace(), Stage::kSteps, "wait for the other nodes");
    return next(step, Clock::now()).text;
  }
  const auto text_for = [&](unsigned rank) { return texts.empty() ? "" : texts.at(rank); };
  for (unsigned rank = 1; rank < heard_.size(); ++rank) send({step, rank, text_for(rank)});
  return text_for(0);
}

unsigned Council::vote(unsigned bits) {
  const auto bits_in = [](const std::string& text) {
    return static_cast<unsigned>(leading_number(text).value_or(0));
  };
  return bits_in(meet(Step::kVote, std::to_string(bits), [&](const Texts& votes) {
    unsigned common = ~0U;
    for (const std::string& one : votes) common &= bits_in(one);
    return Texts(votes.size(), std::to_string(common));
  }));
}

void Council::give_up(const Error& cause) {
  pipe_.send({Step::kFailed, seat_.rank, "", cause.as_blocker()});
}

Duration Council::patience_for(Step step) const {
  const bool is_paused =
      step == Step::kVote || step == Step::kFenced || step == Step::kDumped || step == Step::kOpen;
  return seat_.patience * (is_paused ? 1 : kLongStepFactor);
}

void Council::send(const Memo& memo) {
  const Clock::time_point start = Clock::now();
  for (pipe_.send(memo); !pipe_.flush(); std::this_thread::sleep_for(Duration(1))) {
    if (Clock::now() - start > patience_for(memo.step)) throw silence(memo.step);
  }
}

Memo Council::next(Step step, Clock::time_point start) {
  // Node 0 knows who is late, and so is to be the first to give up.
  const Duration patience = patience_for(step) * (is_leader() ? 10 : 11) / 10;
  for (WaitNotice notice("the job's other nodes");; notice.tick()) {
    if (std::optional<Memo> memo = pipe_.receive()) {
      if (!memo->failure) return std::move(*memo);
      throw Error(
          Outcome::kUndone,
          fmt::format("{}: {}", node_name(memo->rank, seat_.addresses), memo->failure->message),
          memo->failure->remedy, memo->failure->id);
    }
    context_.cancellation().throw_if_requested();
    if (Clock::now() - start > patience) throw silence(step);
    pipe_.wait(kPollInterval);
  }
}

Error Council::silence(Step step) const {
  const auto late =
      std::ranges::find(heard_.begin() + 1, heard_.end(), false, &std::optional<Memo>::has_value);
  const auto rank = is_leader() && late != heard_.end() ? late - heard_.begin() : 0;
  return {Outcome::kUndone,
          fmt::format("{} has not come to the step \"{}\" within {:g} s",
                      node_name(static_cast<unsigned>(rank), seat_.addresses),
                      names(step).at(static_cast<std::size_t>(step)),
                      std::chrono::duration<double>(patience_for(step)).count()),
          "See that node's log and its network. If it is only slower than the others, raise "
          "--peer-timeout.",
          ErrorId::kNodeSilent};
}

}  // namespace ckpt
