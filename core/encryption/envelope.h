#pragma once

#include "core/encryption/cipher.h"
#include "core/pipeline/pipeline.h"

// How a snapshot's manifest and index lie in its envelope.
namespace ckpt {

/// Commits the envelope of a snapshot whose records `stored` has, as SnapshotSink::commit would the
/// snapshot. `sealing` encrypts records on their way there. See binding.h for `binding`.
void commit_envelope(Pipeline& pipeline, const Keyring& keyring, SnapshotSink& stored,
                     RecordSink& sealing, Manifest& manifest, std::span<const Extent> extents,
                     const std::string& binding);

/// Puts the manifest and the extents that are in the envelope in its place. Its records must come
/// decrypted. Returns its binding.
std::string open_envelope(Pipeline& pipeline, const Keyring& keyring, Snapshot& snapshot,
                          const std::string& name);

/// Nothing unless it is authentic.
std::optional<Summary> open_summary(const Keyring& keyring, const Summary& stored);

/// The bytes of a manifest's `sealed`; empty if that is not hex.
std::string sealed_message(const std::string& hex);

}  // namespace ckpt
