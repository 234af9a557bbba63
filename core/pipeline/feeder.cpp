#include "core/pipeline/feeder.h"

namespace ckpt {

Feeder::Feeder(Pipeline& pipeline)
    : pipeline_(pipeline),
      records_(pipeline.records().memory().size() / kRecordBytesMax, kRecordBytesMax) {}

void Feeder::post(TaskGroup& group, std::function<void()> task) {
  thread_.post(group, std::move(task));
}

void Feeder::run_on_worker(TaskGroup& group, std::function<void()> task) {
  while (!not_begun_.wait_briefly(pipeline_.threads() - 1)) {
  }
  not_begun_.start();
  pipeline_.run(group, [this, task = std::move(task)] {
    not_begun_.finish();
    task();
  });
}

}  // namespace ckpt
