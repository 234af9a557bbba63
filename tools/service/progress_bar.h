#pragma once

#include <future>
#include <string>

#include "core/pipeline/monitor.h"

namespace ckpt {

/// Such as "gpu_checkpoint [=====     ] 4.20 GiB of 9.70 GiB, 2.10 GiB/s, 3 s left".
std::string progress_line(const Monitor::Progress& progress);

/// Keeps that line up to date on standard error, for as long as it lives.
class ProgressBar {
 public:
  explicit ProgressBar(const Monitor& monitor);
  ~ProgressBar();

 private:
  std::promise<void> stop_;
  std::future<void> thread_;
};

}  // namespace ckpt
