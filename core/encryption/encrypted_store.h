#pragma once

#include "core/encryption/encryption.h"
#include "core/store/drafts.h"

// All that is written to what these return, or read from it, passes `encryption`. They keep the
// references.
namespace ckpt {

std::shared_ptr<Repository> through(const Encryption& encryption,
                                    std::shared_ptr<Repository> repository);
/// For the loose records of an interrupted command, which belong to no snapshot.
std::unique_ptr<Drafts> through(const Encryption& encryption, Drafts& drafts);

}  // namespace ckpt
