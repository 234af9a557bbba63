// The job's own pseudo-terminals. It may know them by name, so they keep their numbers.

#include "core/resources/kind.h"

namespace ckpt::kinds {
namespace terminals {

void describe(const JobResources& resources, Manifest& manifest) {
  std::set<int> numbers;
  for (const OpenFile& file : all_files(resources.descriptors)) {
    if (file.target.ends_with("/ptmx")) numbers.insert(static_cast<int>(file.number("tty-index")));
  }
  manifest.terminals.assign(numbers.begin(), numbers.end());
}

void check_restore(const RestoreCheck& check) {
  const auto is_taken = [&](int number) {
    return check.options.clone || ::access(fmt::format("/dev/pts/{}", number).c_str(), F_OK) == 0;
  };
  check.plan.own_terminals = std::ranges::any_of(check.manifest.terminals, is_taken);
  if (check.plan.own_terminals) check.plan.free_pids = pids_of(check.manifest);
}

}  // namespace terminals

const Kind kTerminals = {.describe = terminals::describe,
                         .check_restore = terminals::check_restore};

}  // namespace ckpt::kinds
