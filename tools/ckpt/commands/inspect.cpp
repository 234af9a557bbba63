#include <fmt/core.h>

#include "core/base/log.h"
#include "tools/ckpt/command.h"

namespace ckpt {
namespace {

std::string describe(const Manifest& manifest) {
  std::string text;
  const auto row = [&](const char* label, const std::string& value) {
    text += fmt::format("{:<10}{}\n", label, printable(value));
  };
  const HostInfo& host = manifest.host;
  row("Snapshot", fmt::format("{} ({}, format {}{})", manifest.id, to_string(manifest.kind),
                              manifest.format, manifest.sealed.empty() ? "" : ", encrypted"));
  row("Created", fmt::format("{} on {} by {}", manifest.created, host.name, manifest.writer));
  row("Host", fmt::format("{}, Linux {}{}", host.cpu, host.kernel,
                          host.criu.empty() ? "" : ", CRIU " + host.criu));
  if (!host.driver.empty())
    row("Driver", fmt::format("{}, {} engine", host.driver, manifest.engine));
  for (const GpuInfo& gpu : host.gpus) row("GPU", fmt::format("{} ({})", gpu.name, gpu.uuid));

  std::uint64_t gpu_bytes = 0;
  for (const StreamInfo& stream : manifest.streams) {
    if (stream.kind == StreamKind::kGpuImage || stream.kind == StreamKind::kDeviceMemory)
      gpu_bytes += stream.bytes;
  }
  row("Holds", fmt::format("{} of GPU images, {} of host state and files", format_size(gpu_bytes),
                           format_size(manifest.raw_bytes() - gpu_bytes)));
  row("Stored", fmt::format("{} in {} pack{}: {} its own, {} shared with a parent",
                            format_size(manifest.stored_bytes()), manifest.packs.size(),
                            manifest.packs.size() == 1 ? "" : "s",
                            format_size(manifest.stored_bytes() - manifest.shared_bytes()),
                            format_size(manifest.shared_bytes())));
  for (const KeyValue& label : manifest.labels) row("Label", label.key + "=" + label.value);
  if (manifest.is_container()) row("Container", manifest.container.root);
  for (const std::string& path : manifest.saved_paths) row("Files", path);
  for (const ProcessInfo& process : manifest.processes) {
    row("Process",
        fmt::format("{} (user {}{}): {}", process.pid, process.uid,
                    process.driver_thread != 0 ? ", CUDA" : "", join_words(process.command)));
  }
  return text;
}

void run(const Services& services, const Arguments& arguments, Result& result) {
  use_source(services, arguments, result, [&](const SnapshotRef& source) {
    result.manifest = source.open(Trust::kAnyOwner).manifest;
  });
  const Manifest& manifest = *result.manifest;
  services.report = {manifest.processes[0].pid, manifest.engine};
  services.report.note_sizes(manifest);

  result.text = describe(manifest);
  result.text_is_commentary = false;
}

}  // namespace

Command inspect_command() {
  return {"inspect",
          "Show what a snapshot holds",
          "ckpt inspect /nvme/snap --json",
          Command::Kind::kLooks,
          {{"SNAPSHOT", &Arguments::from, "The snapshot", Parameter::Need::kRequired}},
          run};
}

}  // namespace ckpt
