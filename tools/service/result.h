#pragma once

#include "core/job/context.h"
#include "core/job/verbs/status.h"
#include "core/store/retention.h"
#include "core/store/series.h"
#include "core/store/tending.h"

namespace ckpt::service {

/// What came of a request. Each verb fills in the members that concern it, after a failure too.
struct Result {
  Report report;
  std::optional<Error> error;
  double seconds = 0;
  Monitor::PhaseTimes phases;
  std::string limited_by;
  std::optional<int> after_status;  ///< Of the --after command.
  std::optional<std::uint64_t> sent_bytes;
  std::optional<std::string> location;  ///< Of the snapshot that was written, or else read.
  std::optional<std::string> source;    ///< Of the one that was read.
  std::optional<std::vector<PassedOver>> passed_over;
  CheckedParts checked;
  Prospects prospects;
  int signal = 0;  ///< The last that the caller got while its worker ran, and passed on.

  // The answers of the verbs that only look, which never run in a worker.
  std::optional<Manifest> manifest;
  std::optional<JobReport> job;
  std::optional<std::vector<JobReport>> jobs;
  std::optional<std::vector<Listing>> snapshots;  ///< Named by their addresses, as `removed` are.
  std::optional<std::vector<Listing>> removed;
  std::optional<std::vector<SeriesReport>> series;
  std::optional<GpuState> driver_state;
  std::optional<pid_t> driver_thread;

  int exit_code() const { return error ? static_cast<int>(error->outcome()) : 0; }
  bool has_outcome(Outcome outcome) const { return error && error->outcome() == outcome; }
};

/// Writes the warnings and the causes of the error to standard error.
void log_problems(const Result& result);

/// A worker's result on its way to another process of the same build.
std::string pack(const Result& result);
/// Nothing if `packed` was cut short.
std::optional<Result> unpack(std::string_view packed);

}  // namespace ckpt::service
