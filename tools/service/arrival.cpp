#include "tools/service/arrival.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <csignal>

#include "core/base/log.h"
#include "core/encryption/encryption.h"
#include "core/engine/device/side/side_fill.h"
#include "core/format/index.h"
#include "core/format/json_fields.h"
#include "core/job/migration/arrival_fill.h"
#include "core/os/host.h"
#include "core/os/subprocess.h"
#include "io/layout.h"
#include "io/pack_io.h"
#include "tools/service/service.h"

namespace ckpt {

static auto names(IoMode /*mode*/) { return std::array{"auto", "uring", "sync"}; }

}  // namespace ckpt

namespace ckpt::service {
namespace {

constexpr const char* kArrivalVariable = "CKPT_ARRIVAL";
constexpr std::string_view kFillPart = "fill";
// In the subprocess: an end of the BlockQueue, and what a fill is to read.
constexpr int kBlocksFd = 3;
constexpr int kManifestFd = 4;
constexpr int kIndexFd = 5;
constexpr unsigned kFillThreadsMax = 16;

struct Order {
  Arrival arrival;
  Path snapshot;
  Path record;
  Settings settings;
  bool has_blocks = false;
  bool is_verbose = log::is_verbose();
};

template <typename Visit>
void fields(Order& order, Visit visit) {
  visit("arrival", order.arrival);
  visit("snapshot", order.snapshot);
  visit("record", order.record);
  visit("has_blocks", order.has_blocks);
  visit("is_verbose", order.is_verbose);
  visit("threads", order.settings.threads);
  visit("host_memory", order.settings.host_memory);
  visit("io", order.settings.io);
  visit("criu", order.settings.criu);
  visit("trace", order.settings.trace);
  visit("encrypt_key_file", order.settings.encrypt_key_file);
  visit("visible_gpus", order.settings.visible_gpus);
}

std::string text_in(int fd) { return read_text(path_through(fd)).value_or(""); }

// A file for a subprocess to read.
class Input : public OutputCapture {
 public:
  explicit Input(Bytes bytes) { write_all(fd(), bytes, "the request for an arrival"); }
};

// Returns its exit status. It gets `signal` once it is unwanted.
int run_part(std::string_view part, const Order& order, std::map<int, int> descriptors,
             const std::function<bool()>& is_unwanted, int signal) {
  const Input request(text_bytes(to_json_value(order).dump()));
  descriptors.insert({{STDIN_FILENO, request.fd()}, {STDERR_FILENO, STDERR_FILENO}});
  Subprocess helper({.command = {own_program()},
                     .environment = {fmt::format("{}={}", kArrivalVariable, part)},
                     .descriptors = descriptors,
                     .own_session = true});
  std::optional<int> status;
  while (!(status = helper.wait(kPollInterval))) {
    if (is_unwanted()) helper.signal(signal);
  }
  return *status;
}

std::unique_ptr<RecordSource> open_upload(PackIo& io, const Path& snapshot, const Manifest& job) {
  return std::make_unique<PackReader>(
      io, transformed(job.packs, [&](const PackInfo& pack) {
        const Path path = staging_path(snapshot, id_of_data_file(pack.name)) / pack.name;
        return PackIo::adopt(path, open_file(path, O_RDONLY | O_NOFOLLOW));
      }));
}

// Returns the bytes that it has filled.
std::uint64_t fill_arrival(const Order& order) {
  // Nothing that it does outlasts the server.
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  Request request{RestoreJob(), order.settings};
  request.apply_environment();
  ::unsetenv("CUDA_VISIBLE_DEVICES");
  const Settings& settings = request.settings;
  if (std::min(settings.host_memory.value_or(kStreamBytesMax), spare_memory(::getpid())) <
      kRamPerGpuFill) {
    return 0;
  }
  Monitor monitor;
  Pipeline pipeline(monitor, settings.threads != 0
                                 ? settings.threads
                                 : std::min(usable_cores(::getpid()), kFillThreadsMax));
  PackIo io(settings.io, monitor, {});
  const Encryption encryption(pipeline, settings.encrypt_key);
  Snapshot sent{parse_manifest(text_in(kManifestFd), "an arriving job")};
  sent.chunks = {parse_index(text_bytes(text_in(kIndexFd)), sent.manifest, "an arriving job"),
                 encryption.around(open_upload(io, order.snapshot, sent.manifest))};
  const FilledBlocks blocks = fill_for_arrival(*nvidia_host(), pipeline, sent,
                                               {order.arrival.options.gpus, settings.visible_gpus});
  BlockQueue::send(kBlocksFd, blocks);
  return sum_of(blocks, &FilledBlock::bytes);
}

Result restore_arrival(Order order) {
  // The source could not follow this host's links.
  RestoreOptions& options = order.arrival.options;
  for (std::optional<Path>* path :
       {&options.pid_file, &options.network, &options.redirections.standard_output,
        &options.redirections.standard_error}) {
    if (*path) *path = parse_path(**path).value_or(**path);
  }
  Request request{RestoreJob{order.arrival.options,
                             {},
                             {.directory = order.snapshot},
                             Arriving{order.record, order.has_blocks ? kBlocksFd : -1}},
                  order.settings};
  request.settings.wait_for_gpu = order.arrival.wait_for_gpu;
  request.settings.allowed = order.arrival.allowed;
  // Several jobs may arrive at once.
  if (request.settings.trace) *request.settings.trace += "." + order.arrival.id;
  try {
    request.apply_environment();
  } catch (const Error& error) {
    return {.error = error};
  }
  return run(request);
}

}  // namespace

MigrationHost::Restore restore_in_subprocess(const Settings& settings) {
  return [&settings](const Arrival& arrival, const Path& snapshot, const Arriving& site,
                     const std::function<bool()>& is_unwanted) {
    const OutputCapture answer;
    const bool has_blocks = site.filled_blocks >= 0;
    std::map<int, int> descriptors = {{STDOUT_FILENO, answer.fd()}};
    if (has_blocks) descriptors[kBlocksFd] = site.filled_blocks;
    const int status = run_part("restore", {arrival, snapshot, site.record, settings, has_blocks},
                                descriptors, is_unwanted, SIGTERM);
    const std::optional<Result> result = unpack(answer.text());
    if (!result) {
      throw Error(Outcome::kUndone, fmt::format("its restore ended with status {}", status),
                  "See the server's log.", ErrorId::kMigrationFailed);
    }
    if (!result->error) return;
    const Error& error = *result->error;
    for (const Blocker& cause : error.causes()) log::error(cause.message, cause.remedy);
    throw Error(Outcome::kUndone, error.what(), error.remedy(), error.id());
  };
}

MigrationHost::Fill fill_in_subprocess(const Settings& settings) {
  return [&settings](const Arrival& arrival, const Path& snapshot, const Manifest& job,
                     std::span<const Extent> extents, const std::function<bool()>& is_unwanted) {
    BlockQueue queue;
    const Input manifest(text_bytes(serialize_manifest(job)));
    const Input index(serialize_index(extents));
    const int status = run_part(
        kFillPart, {arrival, snapshot, {}, settings},
        {{kBlocksFd, queue.inlet.get()}, {kManifestFd, manifest.fd()}, {kIndexFd, index.fd()}},
        is_unwanted, SIGKILL);
    return status == 0 ? std::move(queue.outlet) : UniqueFd();
  };
}

std::optional<int> run_as_arrival() {
  const std::string part(setting(kArrivalVariable));
  if (part.empty()) return std::nullopt;
  ::unsetenv(kArrivalVariable);
  const auto order = parse_as<Order>(text_in(STDIN_FILENO));
  log::show_times();
  if (part == kFillPart) {
    log::set_level(log::Level::kVerbose);  // the server's log says what was filled, or why not
    std::uint64_t bytes = 0;
    log::if_fails(log::event, [&] { bytes = fill_arrival(order); });
    return bytes > 0 ? 0 : 1;
  }
  log::set_level(order.is_verbose ? log::Level::kVerbose : log::Level::kQuiet);
  const Result result = restore_arrival(order);
  write_all(STDOUT_FILENO, text_bytes(pack(result)), "the result of a restore");
  return result.exit_code();
}

}  // namespace ckpt::service
