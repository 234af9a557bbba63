// libFuzzer targets for everything that parses what ckpt did not just write itself. CKPT_FUZZ names
// the target. Where a checksum guards a parser, the target supplies the right one.

#include <sys/mman.h>
#include <sys/socket.h>

#include <cstdlib>
#include <map>

#include "core/base/log.h"
#include "core/codec/cascade/cascade.h"
#include "core/codec/chunk_codec.h"
#include "core/container/mounts.h"
#include "core/criu/image.h"
#include "core/criu/mending.h"
#include "core/criu/pages.h"
#include "core/criu/run.h"
#include "core/criu/tcp.h"
#include "core/encryption/envelope.h"
#include "core/engine/stream/ring_transfer.h"
#include "core/format/index.h"
#include "core/job/journal/journal.h"
#include "core/os/unix_socket.h"
#include "core/pipeline/memory_pack.h"
#include "core/policy/arbiter/arbiter.h"
#include "core/policy/group/message.h"
#include "core/store/location.h"
#include "core/store/series_record.h"
#include "core/tracker/message.h"
#include "io/salvage.h"
#include "tools/oci/criu_rpc.h"
#include "tools/oci/tenant_settings.h"
#include "transport/s3/folder.h"
#include "transport/tcp/channel.h"

namespace ckpt {
namespace {

using Data = std::vector<std::byte>;

void require(bool condition) {
  if (!condition) std::abort();
}

std::string as_text(Bytes input) {
  return {reinterpret_cast<const char*>(input.data()), input.size()};
}

Pipeline& pipeline() {
  static auto* const kPipeline = new Pipeline(*new Monitor(), 1);
  return *kPipeline;
}

void fuzz_manifest(Bytes input) {
  std::string text = as_text(input);
  const std::string key = R"("checksum": ")";
  const std::size_t at = text.find(key);
  if (at != std::string::npos && at + key.size() + 32 <= text.size()) {
    text.replace(at + key.size(), 32, 32, '0');
    text.replace(at + key.size(), 32, to_hex(hash_of(text_bytes(text))));
  }
  const Manifest manifest = parse_manifest(text, "manifest");
  require(parse_manifest(serialize_manifest(manifest), "manifest") == manifest);
}

void fuzz_index(Bytes input) {
  constexpr std::uint64_t kSize = 64 * kMiB;
  const Manifest manifest{.streams = std::vector<StreamInfo>(64, {.bytes = kSize}),
                          .packs = {{"", kSize}},
                          .index_hash = hash_of(input)};
  const std::vector<Extent> extents = parse_index(input, manifest, "index");
  std::uint64_t end = 0;
  for (const Piece& piece : resolve_pieces(extents_of_stream(extents, 0), kSize)) {
    require(piece.offset == std::exchange(end, end + piece.length));
    require(piece.extent == nullptr || piece.skip() + piece.length <= piece.extent->length);
  }
  require(end == kSize);
}

void fuzz_codec(Bytes input) {
  if (input.size() < 4) return;
  Data plain(load<std::uint32_t>(input) % (kChunkBytesMax + 1));
  static_cast<void>(ChunkCodec::local().decompress(input, plain));
  Data tile(cascade::kTileBytes);
  static_cast<void>(cascade::decode(input, tile));

  Data payload(input.size());
  Data decoded(input.size());
  if (const auto size = ChunkCodec::local().compress(input, payload)) {
    require(ChunkCodec::local().decompress(Bytes(payload).first(*size), decoded));
    require(std::equal(decoded.begin(), decoded.end(), input.begin()));
  }
}

void fuzz_pack(Bytes input) {
  Data pack(input.begin(), input.end());
  for (std::size_t at = 0; at + sizeof(RecordHeader) <= pack.size(); at += kRecordAlignment) {
    const MutableBytes header = MutableBytes(pack).subspan(at);
    constexpr std::size_t kChecked = offsetof(RecordHeader, header_check);
    store(header.subspan(kChecked), hash_of(header.first(kChecked)).low);
  }
  UniqueFd file(::memfd_create("pack", MFD_CLOEXEC));
  write_all(file.get(), pack, "pack");
  PackIo io(IoMode::kSync, pipeline().monitor(), {});
  const StoredChunks chunks = scan_packs(io, {PackIo::adopt("pack", std::move(file))});
  for (const Extent& extent : chunks.extents) pipeline().read_chunk(*chunks.records, extent);
}

// The input is what the tenants of a few hostile jobs report.
void fuzz_arbiter(Bytes input) {
  Clock::time_point now{std::chrono::hours(1)};
  Arbiter arbiter(now);
  std::map<std::uint64_t, std::pair<UniqueFd, std::shared_ptr<TenantLink>>> tenants;
  // As far as the first two GPUs.
  constexpr std::size_t kBytes = sizeof(parking::Report) - 30 * sizeof(parking::GpuShare);
  for (; input.size() >= kBytes; input = input.subspan(kBytes)) {
    parking::Report report;
    std::ranges::copy(input.first(kBytes), std::as_writable_bytes(std::span(&report, 1)).begin());
    auto& [socket, link] = tenants[report.terms.job % 4];
    const bool is_new = !link;
    if (is_new) {
      auto [ours, theirs] = make_socket_pair(SOCK_SEQPACKET | SOCK_NONBLOCK);
      socket = std::move(ours);
      link = std::make_shared<TenantLink>(std::move(theirs));
    }
    tracker::send_message(socket.get(), report);
    link->receive(now += Duration(report.terms.pid_namespace % 4096));
    if (is_new) arbiter.admit(link, now);
    arbiter.advance(now);
    static_cast<void>(arbiter.neighbours_of(*link, now));
  }
}

// The input is the ring's header as a hostile job left it.
void fuzz_ring(Bytes input) {
  static const auto kMemory = std::make_shared<Mapping>(Mapping::anonymous(agent::Ring::kBytes));
  const MutableBytes header = kMemory->bytes().first(sizeof(agent::Ring));
  const auto reset = [&] {
    std::fill(header.begin(), header.end(), std::byte{0});
    std::copy_n(input.begin(), std::min(input.size(), header.size()), header.begin());
  };
  MemoryPack pack;
  ChunkStore store(pipeline(), pack, Compression::kNever);
  store.store({0, 100, 0, text_bytes("state")});
  const std::vector<Extent> extents = store.drain();
  {
    reset();
    RingFeed feed(pipeline(), pack, extents, 200, 0);
    feed.start(kMemory);
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
  reset();
  const RingDrain drain(kMemory, store, 0);
  std::this_thread::sleep_for(std::chrono::microseconds(200));
}

void fuzz_criu(Bytes input) {
  parse_file_request(input);
  telling_log_line(as_text(input));
  cuts_by_address(input);

  const std::string text = as_text(input);
  CriuFiles files;
  std::size_t start = 0;
  for (const char* name :
       {"pagemap-1.img", "mm-1.img", "core-1.img", "files.img", "memfd.img", "pagemap-shmem-1.img",
        "pstree.img", "tty-info.img", "tcp-stream-1.img", "pagemap-2.img", "mm-2.img"}) {
    if (start > text.size()) break;
    const std::size_t end = std::min(text.find("NEXT", start), text.size());
    files[name] = Data(input.data() + start, input.data() + end);
    start = end + 4;
  }
  plan_memory(files);
  try {
    check_inner_connections(files);
    mend_files(files, {}, {});
    tcp_positions(files);
    mend_connections(files, {});
    move_sockets(files, {.own = {{"192.0.2.1", "192.0.2.2"}}});
  } catch (const protozero::exception&) {
    // as is refusing it this way
  }
}

// What a peer may send: the input as it is, and as the head of an intact frame.
void fuzz_frame(Bytes input) {
  std::array<int, 2> ends{};
  require(::socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()) == 0);
  UniqueFd theirs(ends[0]);
  const FrameHeader header = make_frame_header(input, {}, false);
  const Greeting greeting{.encrypted = 0};
  for (const Bytes part : {bytes_of(greeting), bytes_of(header), input, input}) {
    write_all(theirs.get(), part, "frames");
  }
  ::shutdown(theirs.get(), SHUT_WR);
  const Security none(std::nullopt);
  Channel channel(none, Duration(1000), [] {});
  try {
    channel.accept(UniqueFd(ends[1]));
    for (std::array<std::byte, 64> buffer{};;) {
      const std::string head = channel.receive(buffer).head;
      if (const auto request = parse_request(head)) {
        require(to_head(parse_request(to_head(*request)).value()) == to_head(*request));
        is_snapshot_name(request->name);
      }
      parse_reply(head);
      parse_host_and_port(head);
    }
  } catch (const LinkError&) {
    // at the end of the input, if not before
  }
}

void fuzz_text(Bytes input) {
  const std::string text = as_text(input);
  parse_size(text);
  parse_duration(text);
  require(printable(printable(text)) == printable(text));
  if (const auto journal = parse_journal(text)) {
    require(parse_journal(serialize_journal(*journal)).has_value());
  }
}

// What a store, a source of credentials or the user's files may say.
void fuzz_s3(Bytes input) {
  const std::string text = as_text(input);
  s3::parse_fault(text);
  s3::parse_page(text);
  s3::parse_copied_etag(text);
  s3::parse_role_key(text);
  s3::parse_json_key(text);
  s3::writing_of(text);
  Claim::parse(text);
  if (const auto record = SeriesRecord::parse(text))
    require(SeriesRecord::parse(record->text()).value().text() == record->text());
  if (const auto endpoint = s3::parse_endpoint(text))
    require(s3::parse_endpoint(endpoint->url()).value().url() == endpoint->url());
  if (const auto location = parse_location("s3://" + text))
    require(parse_location(location->address()).has_value());
  s3::parse_sections(text, "config");
}

// What a container's runtime, or a node's administrator, may give ckpt.
void fuzz_container(Bytes input) {
  const std::string text = as_text(input);
  CriuRequest::parse(text);
  parse_mounts(text);
  ContainerSpec::parse(text);
  TenantSettings::parse(text, "tenants.json").entry_for("team");
}

// What another node's supervisor may send.
void fuzz_group(Bytes input) {
  if (const auto message = group::Message::parse(as_text(input)))
    require(group::Message::parse(message->text()).value().text() == message->text());
}

// The input is an encrypted record's payload, and then a manifest's root.
void fuzz_encrypted(Bytes input) {
  static const Keyring kKeyring(Key{1});
  const auto size = static_cast<std::uint32_t>(input.size());
  RecordHeader header{.encoding = Encoding::kEncrypted, .length = size, .payload_bytes = size};
  Data record(header.record_bytes());
  std::ranges::copy(input, record.begin() + sizeof header);
  seal_record(header, record);
  require(!kKeyring.open_record(record));
  require(!open_summary(kKeyring, {.sealed = as_text(input)}));
  parse_summary(as_text(input));
}

}  // namespace
}  // namespace ckpt

extern "C" int LLVMFuzzerTestOneInput(const std::byte* data, std::size_t size) {
  const char* name = std::getenv("CKPT_FUZZ");
  static const auto kTarget = std::map<std::string, void (*)(ckpt::Bytes)>{
      {"manifest", ckpt::fuzz_manifest},   {"index", ckpt::fuzz_index},
      {"codec", ckpt::fuzz_codec},         {"pack", ckpt::fuzz_pack},
      {"ring", ckpt::fuzz_ring},           {"arbiter", ckpt::fuzz_arbiter},
      {"criu", ckpt::fuzz_criu},           {"text", ckpt::fuzz_text},
      {"frame", ckpt::fuzz_frame},         {"s3", ckpt::fuzz_s3},
      {"container", ckpt::fuzz_container}, {"encrypted", ckpt::fuzz_encrypted},
      {"group", ckpt::fuzz_group}}.at(name != nullptr ? name : "manifest");
  try {
    kTarget({data, size});
  } catch (const ckpt::Error&) {
    // refusing bad input is right
  }
  return 0;
}
