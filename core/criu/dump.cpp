#include "core/criu/dump.h"

#include "core/base/wait.h"
#include "core/criu/files.h"
#include "core/criu/passed_descriptors.h"
#include "core/criu/tcp.h"

namespace ckpt {
namespace {

CriuRun::Options dump_options(const Path& directory, const CriuDump::Subject& subject) {
  std::vector<std::string> arguments = {"--tree",
                                        std::to_string(inner_id(subject.root)),
                                        "--leave-running",
                                        "--skip-in-flight",
                                        "--link-remap",
                                        "--ghost-limit",
                                        "1G"};
  if (process_status(subject.root).value_or(ProcessStatus()).session != subject.root) {
    arguments.emplace_back("--shell-job");
  }
  for (const std::string& name : subject.external) {
    arguments.insert(arguments.end(), {"--external", name});
  }
  return {CriuRun::Direction::kDump, directory, arguments,
          "pre-dump,post-dump",      {},        subject.keeps_connections};
}

class StreamedDump final : public CriuDump {
 public:
  StreamedDump(const CriuProgram& program, Pipeline& pipeline, const Path& directory,
               const Subject& subject)
      : pipeline_(pipeline),
        criu_(program, dump_options(directory, subject), Namespaces::of(subject.root)) {}
  ~StreamedDump() override;

  ProcessId process() const override { return criu_.id(); }
  void wait_until_ready() override;
  void capture(ChunkStore& store, std::vector<StreamInfo>& streams) override;
  void release() override;

 private:
  void wait_for_exit();

  Pipeline& pipeline_;
  CriuRun criu_;
  bool ready_ = false;
};

// Killing CRIU while it is inside the job can kill the job. Closed pipes make it leave properly.
StreamedDump::~StreamedDump() {
  criu_.hang_up();
  wait_for_exit();
}

// This cannot be cancelled: the job is frozen until CRIU has gone.
void StreamedDump::wait_for_exit() {
  WaitNotice notice("CRIU to let go of the job");
  while (!criu_.process().wait(kPollInterval)) notice.tick();
}

void StreamedDump::wait_until_ready() {
  WaitNotice notice("CRIU to start");
  while (!ready_) {
    pipeline_.cancellation().throw_if_requested();
    notice.tick();
    const CriuRun::Event event = criu_.next_event();
    if (event.kind == CriuRun::Event::Kind::kExit) throw criu_.failure();
    ready_ = event.kind == CriuRun::Event::Kind::kHook;
  }
}

void StreamedDump::capture(ChunkStore& store, std::vector<StreamInfo>& streams) {
  Monitor& monitor = pipeline_.monitor();
  wait_until_ready();
  criu_.proceed();
  CriuFileReader reader(pipeline_, store);
  const auto first = static_cast<std::uint32_t>(streams.size());
  WaitNotice notice("CRIU to dump the job");
  // The pipes refer to the job's live pages, so CRIU stays at its hook until they are empty.
  for (bool dumped = false; !dumped || !reader.finish();) {
    pipeline_.cancellation().throw_if_requested();
    store.throw_if_failed();
    reader.check();
    notice.tick(monitor.gauges().plain_bytes);
    if (dumped) continue;
    const CriuRun::Event event = criu_.next_event();
    if (event.kind == CriuRun::Event::Kind::kExit) throw criu_.failure();
    dumped = event.kind == CriuRun::Event::Kind::kHook;
    if (event.kind != CriuRun::Event::Kind::kFile) continue;
    streams.push_back({StreamKind::kCriuFile, event.name});
    reader.start(event.name, static_cast<std::uint32_t>(streams.size() - 1), criu_.take_pipe());
  }
  // Had CRIU died, the job would have run while its pages were being read.
  if (criu_.process().wait(Duration(0))) throw criu_.failure();
  for (std::uint32_t i = first; i < streams.size(); ++i) streams[i].bytes = reader.size_of(i);
  check_inner_connections(reader.kept());
  check_passed_descriptors(reader.kept());
}

void StreamedDump::release() {
  criu_.proceed();
  wait_for_exit();
  if (criu_.process().wait(Duration(0)) != 0) throw criu_.failure();
}

}  // namespace

std::unique_ptr<CriuDump> start_streamed_dump(const CriuProgram& program, Pipeline& pipeline,
                                              const Path& directory,
                                              const CriuDump::Subject& subject) {
  return std::make_unique<StreamedDump>(program, pipeline, directory, subject);
}

}  // namespace ckpt
