#include "core/job/verbs/series.h"

#include <fmt/core.h>

#include "core/job/verbs/retention.h"

namespace ckpt {

std::string save_next(const Context& context, const Collection& series, SaveOptions save_options,
                      const SeriesOptions& options) {
  Repository& repository = *series.repository();
  NextInSeries next = next_in(series);
  if (options.checks_job) refuse_another_job(next, save_options.pid);
  if (!next.earlier.empty()) save_options.parent = repository.address_of(next.earlier.back().name);
  save_options.replace = false;
  save(context, next.snapshot, save_options);

  try {
    housekeeper_for(context).prune(repository, std::move(next.earlier),
                                   {.newest = options.keep - 1});
  } catch (const Error& error) {
    context.blockers().add({0, fmt::format("older snapshots stay: {}", error.what()),
                            error.remedy(), error.id(), Blocker::Weight::kWarns});
  }
  return next.snapshot.address();
}

}  // namespace ckpt
