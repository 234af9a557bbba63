#pragma once

#include "core/encryption/encryption.h"
#include "core/store/location.h"
#include "core/store/storage.h"

// Each kind of place, with all that is written to it or read from it passing an Encryption. They
// keep the references.
namespace ckpt {

std::unique_ptr<Storage> through(const Encryption& encryption, Storage& storage);
std::shared_ptr<Repository> through(const Encryption& encryption,
                                    std::shared_ptr<Repository> repository);
std::shared_ptr<Peer> through(const Encryption& encryption, std::shared_ptr<Peer> peer);
std::unique_ptr<SnapshotRef> through(const Encryption& encryption,
                                     std::unique_ptr<SnapshotRef> pipe);

}  // namespace ckpt
