#pragma once

#include <optional>
#include <string>

#include "core/job/check.h"

namespace ckpt {

/// What a command has to say, as text for people and as the members of its JSON object.
struct Result {
  Report report;
  std::optional<Error> error;
  std::string text;
  bool text_is_commentary = true;  ///< As opposed to an answer, which --quiet keeps.

  double seconds = 0;
  Monitor::PhaseTimes phases;
  std::string limited_by;
  std::optional<int> after_status;
  std::optional<Path> location;
  std::optional<Manifest> manifest;
  std::optional<JobReport> job;

  int exit_code() const { return error ? static_cast<int>(error->outcome()) : 0; }
};

/// Results on standard output, errors on standard error.
void print(const Result& result, bool as_json, bool quiet);

/// Such as "9.70 GiB (5.60 GiB stored) in 4.1 s, limited by storage", for a command still running.
std::string summarize(const Context& context);

std::string join_words(const std::vector<std::string>& words);

}  // namespace ckpt
