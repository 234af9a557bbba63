#include "core/job/shipment.h"

namespace ckpt {

namespace {

std::optional<Compression> compression_on(const SnapshotWriter& spool, const Context& context,
                                          bool is_leaving) {
  if (!spool.is_immediate()) return context.settings.compression;
  // Compressing early lengthens the spooling, but leaves less to write, read back and free.
  return is_leaving ? std::nullopt : std::optional(Compression::kNever);
}

}  // namespace

Shipment::Shipment(const Context& context, Capture& capture, std::unique_ptr<SnapshotSink> sink,
                   Compression compression, bool is_leaving)
    : context_(context),
      sink_(std::move(sink)),
      spool_(context.storage.create(capture.journal().spool, capture.journal().id, false)),
      forwarder_(context.pipeline, *spool_, compression_on(*spool_, context, is_leaving), *sink_,
                 compression),
      job_(context, capture, *spool_, forwarder_.spooling(),
           is_leaving ? forwarder_.sending() : forwarder_.spooling()) {}

void Shipment::deliver() {
  context_.monitor().begin_phase("send", "storage");
  job_.chunks();
  job_.commit(*sink_, forwarder_.sending());
}

}  // namespace ckpt
