#pragma once

#include <optional>
#include <string>

#include "core/job/verbs/series.h"
#include "core/job/verbs/status.h"
#include "core/process/saved_files/placement.h"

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
  std::optional<std::uint64_t> sent_bytes;
  std::optional<std::string> location;
  std::optional<Manifest> manifest;
  std::optional<JobReport> job;
  std::optional<std::vector<JobReport>> jobs;
  std::optional<std::vector<Listing>> snapshots;  ///< Named by their addresses, as `removed` are.
  std::optional<std::vector<Listing>> removed;
  std::optional<FileChanges> files;
  std::optional<std::vector<PassedOver>> passed_over;

  int exit_code() const { return error ? static_cast<int>(error->outcome()) : 0; }
};

struct Output {
  bool json = false;
  bool quiet = false;
  bool to_standard_error = false;  ///< Results too, and not only errors.
  /// Takes the place of standard error, which may be a restored container's, from the result on.
  std::optional<int> messages_fd;
};

void print(const Result& result, const Output& output);

/// Such as "9.70 GiB (5.60 GiB stored) in 4.1 s, limited by storage", for a command still running.
std::string summarize(const Context& context);

std::string join_words(const std::vector<std::string>& words);

}  // namespace ckpt
