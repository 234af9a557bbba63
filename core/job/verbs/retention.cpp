#include "core/job/verbs/retention.h"

#include <algorithm>

namespace ckpt {

Housekeeper housekeeper_for(const Context& context) {
  // A restore reads on from a snapshot that has lost its name, but `recover` would not find it.
  const auto user_of = [&journals = context.journals](const Path& path) -> std::optional<pid_t> {
    for (const Journal& journal : journals.all()) {
      const bool names_it =
          journal.source == path || std::ranges::count(journal.locations(), path) > 0;
      if (names_it && journal.is_in_force()) return journal.root;
    }
    return std::nullopt;
  };
  return {context.pipeline, context.blockers(), user_of};
}

}  // namespace ckpt
