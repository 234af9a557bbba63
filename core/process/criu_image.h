#pragma once

#include <array>
#include <protozero/pbf_reader.hpp>
#include <vector>

#include "core/base/bytes.h"

// A CRIU image is two magic numbers, then protobuf messages, each after its length. These
// functions throw a protozero::exception.
namespace ckpt::criu_image {

using Message = protozero::pbf_reader;
inline constexpr std::size_t kMagicBytes = 8;

struct NotUnderstood : protozero::exception {};

/// The messages of an image, at least one, each with its length in front.
inline std::vector<Bytes> entries_of(Bytes image) {
  if (image.size() <= kMagicBytes) throw NotUnderstood();
  std::vector<Bytes> entries;
  for (image = image.subspan(kMagicBytes); !image.empty();) {
    if (image.size() < 4 || load<std::uint32_t>(image) > image.size() - 4) throw NotUnderstood();
    entries.push_back(image.first(4 + load<std::uint32_t>(image)));
    image = image.subspan(entries.back().size());
  }
  return entries;
}

inline Message message_in(Bytes entry) {
  return {reinterpret_cast<const char*>(entry.data()) + 4, entry.size() - 4};
}

/// The messages or strings in `field`.
inline std::vector<Message> children(Message message, std::uint32_t field) {
  std::vector<Message> found;
  while (message.next(field, protozero::pbf_wire_type::length_delimited)) {
    found.push_back(message.get_message());
  }
  return found;
}

/// The numbers in a message's first fields, by field number. [0] counts all its other fields.
template <std::size_t LastField>
std::array<std::uint64_t, LastField + 1> numbers_in(Message message) {
  std::array<std::uint64_t, LastField + 1> numbers{};
  while (message.next()) {
    if (message.tag() <= LastField && message.wire_type() == protozero::pbf_wire_type::varint) {
      numbers[message.tag()] = message.get_uint64();
    } else {
      ++numbers[0];
      message.skip();
    }
  }
  return numbers;
}

}  // namespace ckpt::criu_image
