#include "core/job/capture/route.h"

#include "core/job/capture/spool.h"
#include "core/pipeline/forwarder.h"
#include "core/pipeline/write_behind.h"

namespace ckpt {
namespace {

// What the routes share: the directory in which the GPU's state lands first, and the commit.
class RouteVia : public Route {
 public:
  RouteVia(const Context& context, std::unique_ptr<SnapshotSink> first, const Routing& routing)
      : context_(context), first_(std::move(first)), before_commit_(routing.before_commit) {}

  ChunkStore& host_store() override { return gpu_store(); }
  std::uint64_t traffic(std::uint64_t /*gpu_bytes*/, std::uint64_t total_bytes) const override {
    return total_bytes;
  }

  StoredChunks& landed() override {
    landed_.extents = gpu_store().drain();
    if (!landed_.records) landed_.records = first_->read_back();
    return landed_;
  }

 protected:
  void commit_to(SnapshotSink& sink, ChunkStore& store, Manifest& manifest) const {
    const std::vector<Extent> extents = store.drain();
    context_.monitor().begin_phase("commit", "storage");
    context_.cancellation().throw_if_requested();
    if (before_commit_) before_commit_();
    sink.commit(manifest, extents);
    context_.report.note_sizes(manifest);
    context_.report.reused_bytes = store.reused_bytes();
  }

  const Context& context_;
  const std::unique_ptr<SnapshotSink> first_;

 private:
  const std::function<void()> before_commit_;
  StoredChunks landed_;
};

class DirectRoute final : public RouteVia {
 public:
  DirectRoute(const Context& context, std::unique_ptr<SnapshotSink> writer, const Routing& routing)
      : RouteVia(context, std::move(writer), routing),
        store_(context.pipeline, *first_, routing.compression) {}

  ChunkStore& gpu_store() override { return store_; }
  ChunkStore& late_store() override { return store_; }
  void commit(Manifest& manifest) override { commit_to(*first_, store_, manifest); }

 private:
  ChunkStore store_;
};

class SpooledRoute final : public RouteVia {
 public:
  SpooledRoute(const Context& context, std::unique_ptr<SnapshotSink> spool,
               std::unique_ptr<SnapshotSink> writer, const Routing& routing)
      : RouteVia(context, std::move(spool), routing),
        writer_(std::move(writer)),
        spooling_(context.pipeline, *first_, Compression::kNever),
        writing_(context.pipeline, *writer_, routing.compression) {}

  ChunkStore& gpu_store() override { return spooling_; }
  ChunkStore& late_store() override { return writing_; }

  void commit(Manifest& manifest) override {
    context_.monitor().begin_phase("write", "storage");
    context_.monitor().expect(manifest.raw_bytes());
    writing_.copy_from(landed());
    commit_to(*writer_, writing_, manifest);
  }

 private:
  const std::unique_ptr<SnapshotSink> writer_;
  ChunkStore spooling_;
  ChunkStore writing_;
};

class ForwardedRoute final : public RouteVia {
 public:
  ForwardedRoute(const Context& context, std::unique_ptr<SnapshotSink> spool,
                 std::unique_ptr<SnapshotSink> sink, const Routing& routing)
      : RouteVia(context, std::move(spool), routing),
        is_leaving_(routing.is_leaving),
        sink_(std::move(sink)),
        forwarder_(context.pipeline, *first_, spool_compression(routing), *sink_,
                   routing.compression) {}

  ChunkStore& gpu_store() override { return forwarder_.spooling(); }
  ChunkStore& late_store() override { return forwarder_.sending(); }
  ChunkStore& host_store() override {
    return is_leaving_ ? forwarder_.sending() : forwarder_.spooling();
  }
  // A byte counts once on its way into the spool, and again on its way out.
  std::uint64_t traffic(std::uint64_t gpu_bytes, std::uint64_t total_bytes) const override {
    return total_bytes + (is_leaving_ ? gpu_bytes : total_bytes);
  }

  void commit(Manifest& manifest) override {
    context_.monitor().begin_phase("send", "storage");
    forwarder_.spooling().drain();
    commit_to(*sink_, forwarder_.sending(), manifest);
  }

 private:
  std::optional<Compression> spool_compression(const Routing& routing) const {
    if (!first_->is_immediate()) return context_.tuning.compression;
    // Compressing early lengthens the spooling, but leaves less to write, read back and free.
    return routing.is_leaving ? std::nullopt : std::optional(Compression::kNever);
  }

  const bool is_leaving_;
  const std::unique_ptr<SnapshotSink> sink_;
  Forwarder forwarder_;
};

}  // namespace

std::unique_ptr<Route> open_route(const Context& context, const Journal& journal,
                                  const SnapshotRef& destination, Routing routing) {
  routing.create.draft = {journal.id, journal.processes};
  std::unique_ptr<SnapshotSink> sink = destination.create(routing.create);
  if (journal.spool.empty())
    return std::make_unique<DirectRoute>(context, std::move(sink), routing);
  std::unique_ptr<SnapshotSink> spool =
      context.places.resolve(journal.spool)
          .create({.draft =
                       Draft{.id = journal.id, .dependants = journal.processes, .is_spool = true}});
  if (destination.directory() && routing.is_leaving) {
    sink = std::make_unique<WriteBehind>(context.pipeline, std::move(sink), std::move(spool),
                                         write_buffer_bytes(context, journal.spool));
    return std::make_unique<DirectRoute>(context, std::move(sink), routing);
  }
  if (destination.directory())
    return std::make_unique<SpooledRoute>(context, std::move(spool), std::move(sink), routing);
  return std::make_unique<ForwardedRoute>(context, std::move(spool), std::move(sink), routing);
}

}  // namespace ckpt
