#include "core/job/verbs/save.h"

#include <fmt/core.h>

#include "core/base/log.h"
#include "tools/ckpt/command.h"

namespace ckpt {
namespace {

void run(const Services& services, const Arguments& arguments, Result& result) {
  if (arguments.stop && arguments.writes_to_pipe()) {
    throw Error(Outcome::kUsage, "--stop needs a durable snapshot, and a pipe cannot confirm one",
                "Save without --stop, and end the job once you have stored the stream.");
  }
  const Location::Kind kind = arguments.to->kind;
  const std::optional<Location>& parent = arguments.parent;
  if (parent && (kind == Location::Kind::kPeer || kind == Location::Kind::kPipe)) {
    log::note(
        "--parent counts only for a directory or a bucket: a server finds parents by itself, and a "
        "stream has none");
  } else if (parent && parent->kind != kind) {
    throw Error(Outcome::kUsage, "a snapshot and its parent must be in the same kind of place",
                "Give two directories, or two s3:// locations.");
  }
  if (arguments.keep && !arguments.every)
    throw Error(Outcome::kUsage, "--keep is for a series", "Add --every, or run `ckpt prune`.");
  if (arguments.keep_connections && !arguments.stop) {
    throw Error(Outcome::kUsage, "--keep-connections is for a job that is ended",
                "Add --stop, or leave it out: a job that runs on keeps its connections.");
  }
  const SaveOptions options{.pid = *arguments.pid,
                            .parent = parent ? parent->address() : "",
                            .stop = arguments.stop,
                            .trial = !arguments.no_trial,
                            .replace = arguments.force,
                            .compression = arguments.compression,
                            .spool = arguments.spool,
                            .pause = arguments.pause,
                            .files = arguments.files,
                            .labels = arguments.labels,
                            .only_process = arguments.process,
                            .without_layer = arguments.without_layer,
                            .keep_connections = arguments.keep_connections,
                            .stops_later = arguments.stops_at_end && !arguments.has_saved};
  if (arguments.every) {
    result.location = save_next(
        services, services.places.collect(*arguments.to), options,
        {arguments.keep.value_or(SeriesOptions().keep), !arguments.has_saved && !arguments.force});
  } else {
    const auto destination = services.places.resolve(*arguments.to);
    save(services, destination, options);
    result.location = destination.address();
  }
  result.text = fmt::format("Saved {}process {} to {}: {}\n", arguments.stop ? "and stopped " : "",
                            *arguments.pid, printable(*result.location), summarize(services));
}

}  // namespace

Command save_command() {
  return {"save",
          "Snapshot a process and its descendants",
          "ckpt save --pid 4242 --to /nvme/snap --stop",
          Command::Kind::kTouches,
          {{"--pid", &Arguments::pid, "The job's top process", Parameter::Need::kRequired},
           {"--to", &Arguments::to,
            "A new or empty directory, tcp://HOST:PORT/NAME, s3://BUCKET/NAME, or -",
            Parameter::Need::kRequired},
           {"--parent", &Arguments::parent,
            "An earlier snapshot, whose chunks need not be written again"},
           {"--stop", &Arguments::stop, "End the job once the snapshot is durable"},
           {"--no-trial", &Arguments::no_trial, "With --stop, skip the trial restore"},
           {"--keep-connections", &Arguments::keep_connections,
            "With --stop, hold its TCP connections this long for a restore on this host"},
           {"--force", &Arguments::force, "Replace a snapshot that is there, atomically"},
           {"--files", &Arguments::files, "Also take this file or directory; repeatable"},
           {"--label", &Arguments::labels, "A label for list and prune; repeatable"},
           {"--every", &Arguments::every,
            "Make a series, with a snapshot now and after each such interval"},
           {"--keep", &Arguments::keep, "How many snapshots of the series stay (default: 2)"}},
          run};
}

}  // namespace ckpt
