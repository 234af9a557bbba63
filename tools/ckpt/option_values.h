#pragma once

#include "core/store/restore_options.h"

namespace ckpt {

/// "KEY=VALUE". A key has up to 63 letters, digits and `_./-`, and a value is one line of UTF-8.
std::optional<KeyValue> parse_key_value(const std::string& text);
/// "USR1", "SIGUSR1", "RTMIN+3" or a number, if a job can be told anything with it.
std::optional<Signal> parse_signal(const std::string& text);

}  // namespace ckpt
