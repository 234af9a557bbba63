#include "core/job/journal/salvage.h"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>

#include "core/base/ranges.h"
#include "core/pipeline/verify.h"

namespace ckpt {
namespace {

constexpr const char* kUseGoodCopy =
    "Give an intact copy of the directory that the job was suspended to, with --from.";

Path path_of(const UniqueFd& fd) { return path_through(fd.get()); }

StoredChunks open_checked(const Context& context, const Path& location, const std::string& id) {
  Snapshot snapshot;
  try {
    snapshot = context.places.resolve(location).open(Trust::kOursUnderAnyName);
    if (snapshot.manifest.id != id && snapshot.manifest.suspension != id) {
      throw Error(Outcome::kRefused,
                  fmt::format("{} holds the state of another snapshot ({}; the job's is {})",
                              location.string(), snapshot.manifest.id, id),
                  kUseGoodCopy, ErrorId::kWrongSnapshot);
    }
    // The driver cannot be called off once it waits for a chunk.
    context.monitor().begin_phase("verify", "storage");
    verify_snapshot(context.pipeline, snapshot);
  } catch (const Error& error) {
    if (error.outcome() != Outcome::kDamaged && ::access(location.c_str(), F_OK) == 0) throw;
    throw Error(error.outcome(), error.what(), kUseGoodCopy, error.id());
  }
  return std::move(snapshot.chunks);
}

// If the command that was cut short encrypted its chunks, the rest must get the same key.
void require_its_key(const Context& context, Journal& journal) {
  const std::uint64_t given = context.drafts.key_id();
  // With a source, the checkpoint was finished.
  if (given == journal.key_id || journal.locations().empty() || !journal.source.empty()) return;
  if (journal.key_id != 0) {
    throw Error(
        Outcome::kRefused,
        fmt::format("the job's GPU state is encrypted{}", given != 0 ? " with another key" : ""),
        "Give the key of the command that was cut short, by --encrypt-key or CKPT_ENCRYPT_KEY.",
        given != 0 ? ErrorId::kWrongKey : ErrorId::kKeyNeeded);
  }
  // An earlier release's journal does not name its key. salvage() throws if the chunks that are
  // already written have another one.
  context.drafts.salvage(journal.locations(), journal.id, {}, nullptr);
  journal.key_id = given;
  context.journals.write(journal);
}

}  // namespace

void rescue_checkpoint(const Context& context, GpuEngine& engine, Journal& journal) {
  const std::vector<UniqueFd> memory = engine.image().rescue_memory();
  if (memory.empty()) return;
  require_its_key(context, journal);
  std::vector<RescueFile> files = {{path_of(memory[0]), context.memory_budget()}};
  for (const Path& location : journal.locations()) {
    if (context.places.resolve(location).examine(true).in_memory) continue;
    files.push_back({context.drafts.rescue_path(location, journal.id), kStreamBytesMax, true});
  }
  const std::unique_ptr<RecordSink> sink = context.drafts.open_rescue(std::move(files));
  ChunkStore store(context.pipeline, *sink, Compression::kAlways);
  try {
    engine.image().finish_checkpoint(engine.driver(), store);
  } catch (const Error& error) {
    if (!store.has_failed()) throw error.as(Outcome::kPaused);
    throw Error(Outcome::kPaused,
                fmt::format("there is no room for the rest of the GPU's state ({})", error.what()),
                "Free some memory or disk space, or name another disk with --spool.",
                ErrorId::kNoSpace);
  }
}

StoredChunks find_external_chunks(const Context& context, const GpuEngine& engine,
                                  const Journal& journal, const std::optional<Path>& from) {
  const std::vector<ExternalStream> streams = engine.external_streams();
  if (from || !journal.source.empty())
    return open_checked(context, from.value_or(journal.source), streams.at(0).snapshot_id);
  const std::vector<UniqueFd> memory = engine.image().rescue_memory();
  StoredChunks chunks = context.drafts.salvage(journal.locations(), journal.id,
                                               transformed(memory, path_of), nullptr);

  for (const ExternalStream& stream : streams) {
    const auto found = extents_of_stream(chunks.extents, stream.stream);
    const std::uint64_t expected = stream.chunk_count;
    if (found.size() == expected && (found.empty() || found.back().sequence + 1 == expected))
      continue;
    throw Error(Outcome::kDamaged,
                fmt::format("only {} of the {} chunks of process {}'s GPU state were found",
                            found.size(), expected, stream.pid),
                "Put back the files that were moved or deleted, or name a copy with --from.",
                ErrorId::kDamaged);
  }
  return chunks;
}

}  // namespace ckpt
