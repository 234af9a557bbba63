#pragma once

#include <array>

#include "core/process/kinds/kind.h"

namespace ckpt::kinds {

/// Each is defined in the file of its name.
extern const Kind kAddresses, kAttachments, kClock, kConnections, kContainer, kCpu, kCredentials,
    kDescriptors, kFiles, kHelpers, kIoUring, kIpc, kListeners, kNamespaces, kOriginal, kOutputs,
    kPids, kQueues, kRdma, kRemadeFiles, kSession, kSharedFiles, kTerminals, kThreads,
    kThreadStates;

/// Every step goes through the kinds in this order, so it is also the order of their blockers.
inline constexpr std::array kTable = {
    &kCpu,           // checked at restore
    &kClock,         // checked at restore
    &kNamespaces,    // checked at save
    &kSession,       // checked at save
    &kCredentials,   // checked at save
    &kAddresses,     // checked at save
    &kIoUring,       // checked at save
    &kDescriptors,   // checked at save
    &kIpc,           // checked at save
    &kRdma,          // checked at save
    &kConnections,   // never blocks
    &kAttachments,   // never blocks; found after kConnections
    &kQueues,        // checked at save
    &kHelpers,       // checked at save
    &kRemadeFiles,   // checked at save
    &kContainer,     // checked at both; found after kAttachments and kRemadeFiles, and amends them
    &kOriginal,      // checked at restore
    &kListeners,     // checked at restore
    &kFiles,         // checked at both; found after kAttachments, which it leaves out
    &kSharedFiles,   // checked at restore
    &kPids,          // never blocks
    &kTerminals,     // never blocks
    &kThreads,       // never blocks
    &kThreadStates,  // checked at save
    &kOutputs,       // checked at restore
};

}  // namespace ckpt::kinds
