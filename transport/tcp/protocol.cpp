#include "transport/tcp/protocol.h"

#include "core/format/json_fields.h"

namespace ckpt {

static auto names(Verb /*verb*/) {
  return std::array{"examine", "begin", "known",     "reuse", "put",   "put-index", "commit",
                    "discard", "open",  "get-index", "get",   "check", "prepare",   "decide",
                    "forget",  "list",  "remove",    "sweep", "fill",  "read-note", "swap-note"};
}
static auto names(Decision::State /*state*/) { return std::array{"unknown", "running", "aborted"}; }

template <typename Visit>
void fields(RecordLocation& location, Visit visit) {
  visit("pack", location.pack);
  visit("bytes", location.bytes);
  visit("offset", location.offset);
}

template <typename Visit>
void fields(Decision& decision, Visit visit) {
  visit("state", decision.state);
  visit("pid", decision.pid);
}

template <typename Visit>
void fields(Request& request, Visit visit) {
  visit("verb", request.verb);
  visit("name", Optional(request.name));
  visit("id", Optional(request.id));
  visit("replace", Optional(request.replace));
  visit("arriving_bytes", Optional(request.arriving_bytes));
  visit("arriving_gpu_bytes", Optional(request.arriving_gpu_bytes));
  visit("unchecked", Optional(request.unchecked));
  visit("go", Optional(request.go));
  visit("offset", Optional(request.offset));
  visit("hash", Optional(request.hash));
  visit("length", Optional(request.length));
  visit("location", Optional(request.location));
  visit("arrival", Optional(request.arrival));
  visit("snapshot", Optional(request.snapshot));
  visit("with_record", Optional(request.with_record));
  visit("version", Optional(request.version));
}

template <typename Visit>
void fields(Reply& reply, Visit visit) {
  visit("outcome", reply.outcome);
  visit("message", Optional(reply.message));
  visit("remedy", Optional(reply.remedy));
  visit("blockers", Optional(reply.blockers));
  visit("bytes", Optional(reply.bytes));
  visit("in_memory", Optional(reply.in_memory));
  visit("location", Optional(reply.location));
  visit("decision", Optional(reply.decision));
  visit("filled", Optional(reply.filled));
  visit("error_id", Optional(reply.error_id));
  visit("version", Optional(reply.version));
  visit("swapped", Optional(reply.is_swapped));
}

template <typename Visit>
void fields(Listing& listing, Visit visit) {
  visit("name", listing.name);
  visit("summary", Optional(listing.summary));
  visit("problem", Optional(listing.problem));
}

namespace {

std::uint64_t header_check(const FrameHeader& header) {
  return hash_of(bytes_of(header).first(offsetof(FrameHeader, header_check))).low;
}

// Without the fields that have their default.
template <typename Message>
std::string head_of(const Message& message, const char* required) {
  static const Json kDefaults = to_json_value(Message());
  Json json = to_json_value(message);
  for (const auto& [name, value] : kDefaults.items()) {
    if (name != required && json[name] == value) json.erase(name);
  }
  return json.dump();
}

template <typename Message>
std::optional<Message> parse_head(std::string_view head) {
  return has_modest_shape(head) ? try_parse_as<Message>(head) : std::nullopt;
}

}  // namespace

std::uint64_t content_check(Bytes head, Bytes body) {
  return hash_of(head).low ^ hash_of(body).high;
}

FrameHeader make_frame_header(Bytes head, Bytes body, bool encrypted) {
  FrameHeader header{.head_bytes = static_cast<std::uint32_t>(head.size()),
                     .body_bytes = body.size(),
                     .content_check = encrypted ? 0 : content_check(head, body)};
  header.header_check = header_check(header);
  return header;
}

bool is_valid(const FrameHeader& header) {
  return header.magic == FrameHeader::kMagic && header.header_check == header_check(header) &&
         header.head_bytes <= kHeadBytesMax && header.body_bytes <= kBodyBytesMax;
}

std::string_view to_string(Verb verb) { return names(verb).at(static_cast<std::size_t>(verb)); }

std::string to_head(const Request& request) { return head_of(request, "verb"); }
std::string to_head(const Reply& reply) { return head_of(reply, "outcome"); }
std::optional<Request> parse_request(std::string_view head) { return parse_head<Request>(head); }
std::optional<Reply> parse_reply(std::string_view head) { return parse_head<Reply>(head); }

std::string to_line(const Listing& listing) { return head_of(listing, "name") + '\n'; }
std::optional<Listing> parse_listing(std::string_view line) { return parse_head<Listing>(line); }

}  // namespace ckpt
