// The per-chunk kernels on one core, each beside a baseline.
//
// usage: kernel_bench [--benchmark_...] [--avx2] [FILE...]
// The codec runs on each FILE, or without any on synthetic data. --avx2 does without AVX-512.

#include <benchmark/benchmark.h>
#include <fcntl.h>
#include <hwy/targets.h>
#include <zstd.h>

#include <map>

#include "bench/synthetic.h"
#include "core/agent/copy_kernel.h"
#include "core/base/file.h"
#include "core/codec/cascade/cascade.h"
#include "core/codec/chunk_codec.h"
#include "core/format/index.h"

namespace ckpt {
namespace {

using Data = std::vector<std::byte>;

// Times `kernel` over `data` in chunks. It returns what it stores of a chunk.
template <typename Kernel>
void over_chunks(benchmark::State& state, Bytes data, Kernel kernel) {
  std::size_t stored = 0;
  while (state.KeepRunning()) {
    stored = 0;
    for (std::size_t at = 0; at < data.size(); at += kChunkBytesMax) {
      stored +=
          kernel(data.subspan(at, std::min(kChunkBytesMax, data.size() - at)), at / kChunkBytesMax);
      benchmark::ClobberMemory();
    }
  }
  state.SetBytesProcessed(state.iterations() * static_cast<std::int64_t>(data.size()));
  state.counters["ratio"] = static_cast<double>(data.size()) / static_cast<double>(stored);
}

// Whole records, so hashing, headers and padding count against ckpt.
void encode(benchmark::State& state, Bytes data) {
  Data record(kRecordBytesMax);
  over_chunks(state, data, [&](Bytes chunk, std::size_t /*number*/) {
    RecordHeader header;
    return make_record(chunk, header, record).size();
  });
}

// As a restore does.
void decode(benchmark::State& state, Bytes data) {
  std::vector<std::pair<Hash, Data>> records;
  Data buffer(kRecordBytesMax);
  for (std::size_t at = 0; at < data.size(); at += kChunkBytesMax) {
    RecordHeader header;
    const Bytes record =
        make_record(data.subspan(at, std::min(kChunkBytesMax, data.size() - at)), header, buffer);
    records.emplace_back(header.hash, Data(record.begin(), record.end()));
  }
  over_chunks(state, data, [&](Bytes chunk, std::size_t number) {
    const auto& [hash, record] = records[number];
    if (hash != Hash() &&
        !ChunkCodec::local().decode_record(record, hash, MutableBytes(buffer).first(chunk.size()),
                                           Check::kPlainBytes)) {
      state.SkipWithError("a chunk did not survive");
    }
    return record.size();
  });
}

void zstd_level_1(benchmark::State& state, Bytes data) {
  Data frame(ZSTD_compressBound(kChunkBytesMax));
  const std::unique_ptr<ZSTD_CCtx, decltype(&ZSTD_freeCCtx)> context(ZSTD_createCCtx(),
                                                                     ZSTD_freeCCtx);
  over_chunks(state, data, [&](Bytes chunk, std::size_t /*number*/) {
    return ZSTD_compressCCtx(context.get(), frame.data(), frame.size(), chunk.data(), chunk.size(),
                             1);
  });
}

template <typename Kernel>
void add_memory_kernel(const char* name, Content content, Kernel kernel) {
  benchmark::RegisterBenchmark(name, [=](benchmark::State& state) {
    const Data from = synthetic(content, 256 * kMiB);
    Data to(from.size());
    over_chunks(state, from, [&](Bytes chunk, std::size_t number) {
      kernel(chunk, &to[number * kChunkBytesMax]);
      return chunk.size();
    });
  });
}

// Writing, checking and resolving the index of a job with that many chunks.
void index_of_chunks(benchmark::State& state) {
  const auto count = static_cast<std::uint64_t>(state.range(0));
  std::vector<Extent> extents;
  extents.reserve(count);
  for (std::uint64_t i = 0; i < count; ++i) {
    extents.push_back({0, kChunkBytesMax, i * kChunkBytesMax, i, {}, {0, kRecordAlignment, 0}});
  }
  Manifest manifest{.streams = {{.bytes = count * kChunkBytesMax}}, .packs = {{"", kMiB}}};
  while (state.KeepRunning()) {
    const Data file = serialize_index(extents);
    manifest.index_hash = hash_of(file);
    benchmark::DoNotOptimize(
        resolve_pieces(parse_index(file, manifest, ""), count * kChunkBytesMax));
  }
  state.SetItemsProcessed(state.iterations() * state.range(0));
}

void add_benchmarks(std::span<char*> files, std::map<std::string, Data>& inputs) {
  if (!files.empty() && files[0] == std::string_view("--avx2")) {
    hwy::DisableTargets(HWY_AVX2 - 1);  // the better targets have the lower bits
    // In this order, since each look at the targets makes Highway 1.0 choose anew from all of them.
    cascade::best_levels();
    hwy::GetChosenTarget().Update(hwy::SupportedTargets());
    files = files.subspan(1);
  }
  for (const Path path : files) {
    const UniqueFd file = open_file(path, O_RDONLY);
    read_up_to(file.get(), inputs[path.stem()] = Data(file_size(file.get(), path)), path);
  }
  if (files.empty()) {
    const std::map<std::string, Content> kinds = {{"bf16", Content::kBf16},
                                                  {"fp32", Content::kFp32},
                                                  {"fp16", Content::kFp16},
                                                  {"fp8", Content::kFp8},
                                                  {"noise", Content::kNoise}};
    for (const auto& [name, content] : kinds) inputs[name] = synthetic(content, 32 * kMiB);
    add_memory_kernel("copy/memcpy", Content::kNoise,
                      [](Bytes from, std::byte* to) { std::memcpy(to, from.data(), from.size()); });
    add_memory_kernel("copy/stream", Content::kNoise, [](Bytes from, std::byte* to) {
      agent::stream_copy(to, from.data(), from.size(), false);
    });
    add_memory_kernel("hash", Content::kNoise, [](Bytes from, std::byte* to) {
      store({to, sizeof(Hash)}, hash_of(from));
    });
    add_memory_kernel("zero_test", Content::kZeros, [](Bytes from, std::byte* to) {
      store({to, 1}, is_zero(from));
    });
    benchmark::RegisterBenchmark("index", index_of_chunks)
        ->RangeMultiplier(10)
        ->Range(10'000, 10'000'000);
  }
  for (const auto& [name, data] : inputs) {
    benchmark::RegisterBenchmark(("encode/" + name).c_str(), encode, Bytes(data));
    benchmark::RegisterBenchmark(("decode/" + name).c_str(), decode, Bytes(data));
    benchmark::RegisterBenchmark(("zstd/" + name).c_str(), zstd_level_1, Bytes(data));
  }
}

}  // namespace
}  // namespace ckpt

int main(int argc, char** argv) {
  try {
    benchmark::Initialize(&argc, argv);
    std::map<std::string, ckpt::Data> inputs;
    ckpt::add_benchmarks(std::span(argv, static_cast<std::size_t>(argc)).subspan(1), inputs);
    benchmark::RunSpecifiedBenchmarks();
    return 0;
  } catch (const std::exception& error) {
    static_cast<void>(std::fprintf(stderr, "kernel_bench: %s\n", error.what()));
    return 1;
  }
}
