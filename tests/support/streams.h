#pragma once

#include "core/pipeline/chunk_store.h"
#include "core/pipeline/memory_pack.h"
#include "core/pipeline/stream_loader.h"
#include "tests/support/data.h"

namespace ckpt {

/// Some MiB of floats, noise and zeros.
inline const Data& mixed_stream() {
  static const Data kStream = [] {
    Data all;
    for (const Content content :
         {Content::kBf16, Content::kZeros, Content::kNoise, Content::kText}) {
      const Data part = synthetic(content, 700'001);
      all.insert(all.end(), part.begin(), part.end());
    }
    return all;
  }();
  return kStream;
}

/// A pack that, like a disk, finishes its work on other threads, and can be made to fail.
class SlowPack : public MemoryPack {
 public:
  void write(Bytes record, RecordSink::Done done) override {
    threads_.post([this, record, done = std::move(done)] {
      if (--writes_left < 0) return done({}, std::make_exception_ptr(os_error("write", ENOSPC)));
      MemoryPack::write(record, done);
    });
  }

  void read(RecordLocation location, MutableBytes into, RecordSource::Done done) override {
    threads_.post([this, location, into, done = std::move(done)] {
      MemoryPack::read(location, into, [&](const std::exception_ptr& failure) {
        if (location.offset == damaged_offset) into[100] ^= std::byte{1};
        done(failure);
      });
    });
  }

  bool is_immediate() const override { return false; }

  std::atomic<int> writes_left = 1'000'000;
  std::atomic<std::uint64_t> damaged_offset = ~std::uint64_t{0};

 private:
  WorkerPool threads_{3};
};

class PipelineTest : public testing::Test {
 protected:
  std::vector<Extent> store_all(RecordSink& sink, Bytes stream, std::size_t chunk_bytes = 100'003) {
    ChunkStore store(pipeline_, sink, Compression::kAlways);
    for (std::size_t at = 0; at < stream.size(); at += chunk_bytes) {
      const Bytes bytes = stream.subspan(at, std::min(chunk_bytes, stream.size() - at));
      store.submit({0, at, at / chunk_bytes, bytes}, nullptr);
    }
    return store.drain();
  }

  /// If it throws, `loaded_` has what came through before.
  const Data& load_all(RecordSource& source, std::span<const Extent> extents, std::size_t size) {
    loaded_.clear();
    StreamLoader loader(pipeline_, source, resolve_pieces(extents, size), 0);
    load_in_order(loader, 3, [&](std::uint64_t offset, Bytes bytes) {
      EXPECT_EQ(offset, loaded_.size());
      loaded_.insert(loaded_.end(), bytes.begin(), bytes.end());
    });
    return loaded_;
  }

  Monitor monitor_{true};
  Pipeline pipeline_{monitor_, 3};
  Data loaded_;
};

}  // namespace ckpt
