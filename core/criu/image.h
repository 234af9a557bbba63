#pragma once

#include <algorithm>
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

/// The message that `bytes` start with, and its length in front.
inline Bytes entry_at(Bytes bytes) {
  if (bytes.size() < 4 || load<std::uint32_t>(bytes) > bytes.size() - 4) throw NotUnderstood();
  return bytes.first(4 + load<std::uint32_t>(bytes));
}

inline Bytes first_entry_of(Bytes image) {
  return entry_at(image.subspan(std::min(kMagicBytes, image.size())));
}

/// The messages of an image, at least one.
inline std::vector<Bytes> entries_of(Bytes image) {
  std::vector<Bytes> entries = {first_entry_of(image)};
  image = image.subspan(kMagicBytes);
  while (!(image = image.subspan(entries.back().size())).empty())
    entries.push_back(entry_at(image));
  return entries;
}

/// Appends one message, which is `message` and then `more`.
inline void append_entry(std::vector<std::byte>& image, Bytes message, Bytes more = {}) {
  const auto length = static_cast<std::uint32_t>(message.size() + more.size());
  for (const Bytes part : {bytes_of(length), message, more}) {
    image.insert(image.end(), part.begin(), part.end());
  }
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
