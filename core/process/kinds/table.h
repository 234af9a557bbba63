#pragma once

#include <array>

#include "core/process/kinds/kind.h"

namespace ckpt::kinds {

/// Each is defined in the file of its name.
extern const Kind kAttachments, kClock, kConnections, kCpu, kCredentials, kFiles, kIoUring,
    kKernelEvents, kListeners, kNamespaces, kOriginal, kOutputs, kPids, kRdma, kSession,
    kSharedFiles;

/// Every step goes through the kinds in this order, so it is also the order of their blockers.
inline constexpr std::array kTable = {
    &kCpu,           // checked at restore
    &kClock,         // checked at restore
    &kNamespaces,    // checked at save
    &kSession,       // checked at save
    &kCredentials,   // checked at save
    &kIoUring,       // checked at save
    &kKernelEvents,  // checked at save
    &kRdma,          // checked at save
    &kAttachments,   // never blocks
    &kOriginal,      // checked at restore
    &kConnections,   // never blocks
    &kListeners,     // checked at restore
    &kFiles,         // checked at both; found after kAttachments, which it leaves out
    &kSharedFiles,   // checked at restore
    &kPids,          // never blocks
    &kOutputs,       // checked at restore
};

}  // namespace ckpt::kinds
