#include "tools/oci/criu_rpc.h"

#include <fmt/core.h>

#include <protozero/pbf_builder.hpp>

#include "core/criu/image.h"

namespace ckpt {
namespace {

using criu_image::Message;
using Tag = protozero::pbf_tag_type;

constexpr std::uint32_t kServiceMagic = 0x55105940;
constexpr std::uint32_t kStatisticsMagic = 0x57093306;

// As in CRIU's images/rpc.proto.
enum class Request : Tag { kType = 1, kOptions = 2, kNotifySuccess = 3 };
enum class Reply : Tag {
  kType = 1,
  kSuccess = 2,
  kDump = 3,
  kRestore = 4,
  kNotify = 5,
  kErrno = 7,
  kMessage = 9
};
enum class Pair : Tag { kFirst = 1, kSecond = 2 };
enum class Option : Tag {
  kImagesDirFd = 1,
  kPid = 2,
  kLeaveRunning = 3,
  kExtUnixSk = 4,
  kEvasiveDevices = 6,
  kFileLocks = 8,
  kLogLevel = 9,
  kLogFile = 10,
  kNotifyScripts = 12,
  kRoot = 13,
  kWorkDirFd = 17,
  kExtMnt = 23,
  kManageCgroups = 24,
  kCgRoot = 25,
  kRstSibling = 26,
  kInheritFd = 27,
  kManageCgroupsMode = 34,
  kExternal = 37,
  kEmptyNs = 38,
  kJoinNs = 39,
  kFreezeCgroup = 44,
  kTcpSkipInFlight = 46,
  kOrphanPtsMaster = 50,
  kConfigFile = 51,
  kTcpClose = 52,
  kLsmProfile = 53,
  kLsmMountContext = 63,
};

std::string text_in(Message pair, Pair member) {
  return criu_image::child(pair, member).to_string();
}

void take_number(Option option, std::uint64_t value, CriuRequest& request) {
  constexpr std::uint64_t kIgnoreCgroups = 0;
  switch (option) {
    using enum Option;
    case kImagesDirFd:
      request.images_fd = static_cast<int>(value);
      break;
    case kWorkDirFd:
      request.work_fd = static_cast<int>(value);
      break;
    case kPid:
      request.pid = static_cast<pid_t>(value);
      break;
    case kLeaveRunning:
      request.leaves_running = value != 0;
      break;
    case kNotifyScripts:
      request.wants_notices = value != 0;
      break;
    case kManageCgroupsMode:
      if (value == kIgnoreCgroups)
        request.setup.criu_options.emplace_back("--manage-cgroups=ignore");
      break;
    // ckpt does these whether it is asked to or not.
    case kExtUnixSk:
    case kEvasiveDevices:
    case kFileLocks:
    case kLogLevel:
    case kManageCgroups:
    case kRstSibling:
    case kEmptyNs:
    case kTcpSkipInFlight:
    case kOrphanPtsMaster:
    case kTcpClose:
      break;
    default:
      request.needs_criu = request.needs_criu || value != 0;
  }
}

void take_text(Option option, Message value, CriuRequest& request) {
  ContainerSetup& setup = request.setup;
  const std::string text = value.to_string();
  const auto first = [&] { return text_in(value, Pair::kFirst); };
  const auto second = [&] { return text_in(value, Pair::kSecond); };
  switch (option) {
    using enum Option;
    case kLogFile:
      request.log_name = text;
      break;
    case kRoot:
      setup.root = text;
      break;
    case kFreezeCgroup:
      request.freezer = text;
      break;
    case kExtMnt:
      setup.mounts[first()] = second();
      break;
    case kJoinNs:
      setup.namespaces[first()] = second();
      break;
    case kCgRoot:
      request.cgroup_roots[first()] = second();
      setup.criu_options.push_back(
          fmt::format("--cgroup-root={}{}{}", first(), first().empty() ? "" : ":", second()));
      break;
    case kLsmProfile:
      if (!text.empty()) setup.criu_options.push_back("--lsm-profile=" + text);
      break;
    case kLsmMountContext:
      if (!text.empty()) setup.criu_options.push_back("--lsm-mount-context=" + text);
      break;
    case kInheritFd:
      // The rest are the standard streams, which ckpt connects by their numbers.
      if (first() == kContainerNetwork)
        request.network_fd = static_cast<int>(criu_image::Numbers<Pair>(value)[Pair::kSecond]);
      break;
    case kExternal:
      request.needs_criu = request.needs_criu || !text.starts_with("net[");
      break;
    case kConfigFile:
      break;
    default:
      request.needs_criu = request.needs_criu || !text.empty();
  }
}

std::string reply_with(CriuRequest::Type type, bool is_success, Reply field,
                       const std::string& value) {
  std::string packet;
  protozero::pbf_builder<Reply> reply(packet);
  reply.add_enum(Reply::kType, static_cast<int>(type));
  reply.add_bool(Reply::kSuccess, is_success);
  if (!is_success) reply.add_int32(Reply::kErrno, EIO);
  if (!value.empty()) reply.add_string(field, value);
  return packet;
}

}  // namespace

std::optional<CriuRequest> CriuRequest::parse(std::string_view packet) {
  try {
    const Message message(packet.data(), packet.size());
    const criu_image::Numbers<Request> numbers(message);
    CriuRequest request{static_cast<Type>(numbers[Request::kType]),
                        numbers[Request::kNotifySuccess] != 0};
    request.setup.criu_options = {"--manage-cgroups=soft"};
    for (protozero::pbf_message<Option> option(criu_image::child(message, Request::kOptions));
         option.next();) {
      const Option tag = option.tag();  // reading the value clears it
      if (option.wire_type() == protozero::pbf_wire_type::varint) {
        take_number(tag, option.get_uint64(), request);
      } else if (option.wire_type() == protozero::pbf_wire_type::length_delimited) {
        take_text(tag, option.get_view(), request);
      } else {
        return std::nullopt;
      }
    }
    return request;
  } catch (const protozero::exception&) {
    return std::nullopt;
  }
}

std::string criu_reply(CriuRequest::Type type, const std::string& problem, pid_t pid) {
  if (!problem.empty()) return reply_with(type, false, Reply::kMessage, problem);
  // A dump's has 0 there, for "not restored". libcriu crashes without it.
  std::string details;
  protozero::pbf_builder<Pair>(details).add_int32(Pair::kFirst, pid);
  return reply_with(type, true, type == CriuRequest::Type::kDump ? Reply::kDump : Reply::kRestore,
                    details);
}

std::string criu_notice(const std::string& step, pid_t pid) {
  std::string notice;
  protozero::pbf_builder<Pair> builder(notice);
  builder.add_string(Pair::kFirst, step);
  builder.add_int32(Pair::kSecond, pid);
  return reply_with(CriuRequest::Type::kNotify, true, Reply::kNotify, notice);
}

// As in CRIU's images/stats.proto, whose fields are nearly all required.
std::string criu_statistics(CriuRequest::Type type, Clock::duration took) {
  const bool is_dump = type == CriuRequest::Type::kDump;
  const Tag last = is_dump ? 9 : 4;
  const Tag time = is_dump ? 2 : 4;  // frozen_time, restore_time
  const auto microseconds =
      std::min<std::uint64_t>(took / std::chrono::microseconds(1), UINT32_MAX);
  std::string figures;
  for (Tag field = 1; field <= last; ++field)
    protozero::pbf_writer(figures).add_uint64(field, field == time ? microseconds : 0);
  std::string entry;
  protozero::pbf_builder<Pair>(entry).add_string(is_dump ? Pair::kFirst : Pair::kSecond, figures);
  const std::array head = {kServiceMagic, kStatisticsMagic,
                           static_cast<std::uint32_t>(entry.size())};
  return std::string(reinterpret_cast<const char*>(head.data()), sizeof head) + entry;
}

}  // namespace ckpt
