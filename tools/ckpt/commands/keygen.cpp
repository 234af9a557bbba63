#include <fmt/core.h>

#include "core/base/log.h"
#include "core/encryption/key.h"
#include "tools/ckpt/command.h"

namespace ckpt {

namespace {

void run(const Services& /*services*/, const Arguments& arguments, Result& result) {
  generate_key(*arguments.path);
  result.text = fmt::format("Wrote a key to {}; copy it to the other nodes\n",
                            printable(arguments.path->string()));
}

}  // namespace

Command keygen_command() {
  return {"keygen",
          "Write a new key for --key-file",
          "ckpt keygen /etc/ckpt/key",
          Command::Kind::kLooks,
          {{"FILE", &Arguments::path, "A new file", Parameter::Need::kRequired}},
          run};
}

}  // namespace ckpt
