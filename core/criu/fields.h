#pragma once

#include <cstdint>
#include <protozero/types.hpp>

// The fields that ckpt uses of CRIU's messages. Each enum is a message in the named file of CRIU's
// images/ folder, and both keep CRIU's names.
namespace ckpt::criu_image {

using Tag = protozero::pbf_tag_type;

// core.proto
enum class CoreEntry : Tag { kThreadCore = 5 };
enum class TaskKobjIdsEntry : Tag { kFilesId = 2, kTimeNsId = 12 };
enum class ThreadCoreEntry : Tag { kRseqEntry = 15 };

// fdinfo.proto
enum class FileEntry : Tag {
  kType = 1,
  kId = 2,
  kReg = 3,
  kIsk = 4,
  kPsk = 6,
  kTfd = 12,
  kIfy = 13,
  kFfy = 14,
  kUsk = 16,
  kPipe = 18,
  kMemfd = 20,
  kPidfd = 22
};
enum class FdinfoEntry : Tag { kId = 1, kType = 3, kFd = 4 };

// fh.proto
enum class FhEntry : Tag { kPath = 4 };

// file-lock.proto
enum class FileLockEntry : Tag { kPid = 3, kFd = 4 };

// fown.proto
enum class FownEntry : Tag { kUid = 1, kEuid = 2, kSignum = 3, kPidType = 4, kPid = 5 };

// fsnotify.proto
enum class InotifyFileEntry : Tag { kWd = 5 };
enum class InotifyWdEntry : Tag { kFHandle = 7 };
enum class FanotifyFileEntry : Tag { kMark = 6 };
enum class FanotifyMarkEntry : Tag { kIe = 7 };
enum class FanotifyInodeMarkEntry : Tag { kFHandle = 2 };

// ghost-file.proto
enum class GhostFileEntry : Tag { kDev = 4, kIno = 5, kMtim = 8 };

// img-streamer.proto
enum class ImgStreamerRequestEntry : Tag { kFilename = 1 };
enum class ImgStreamerReplyEntry : Tag { kExists = 1 };

// inventory.proto
enum class InventoryEntry : Tag { kRootIds = 3 };

// memfd.proto
enum class MemfdFileEntry : Tag { kInodeId = 5 };
enum class MemfdInodeEntry : Tag { kShmid = 5, kInodeId = 7 };

// mm.proto
enum class MmEntry : Tag { kMmStartStack = 5, kExeFileId = 12, kVmas = 14 };

// mnt.proto
enum class MntEntry : Tag {
  kFstype = 1,
  kMntId = 2,
  kRootDev = 3,
  kParentMntId = 4,
  kFlags = 5,
  kRoot = 6,
  kMountpoint = 7,
  kSource = 8,
  kOptions = 9,
  kExtKey = 18
};

// packet-sock.proto
enum class PacketSockEntry : Tag { kIfindex = 5, kMclist = 16 };

// pagemap.proto
enum class PagemapHead : Tag { kPagesId = 1 };
enum class PagemapEntry : Tag {
  kVaddr = 1,
  kCompatNrPages = 2,
  kInParent = 3,
  kFlags = 4,
  kNrPages = 5
};

// pipe.proto
enum class PipeEntry : Tag { kPipeId = 2 };

// pstree.proto
enum class PstreeEntry : Tag { kPid = 1, kPpid = 2, kPgid = 3, kSid = 4, kThreads = 5 };

// regfile.proto
enum class RegFileEntry : Tag {
  kId = 1,
  kFlags = 2,
  kPos = 3,
  kFown = 5,
  kName = 6,
  kMntId = 7,
  kSize = 8,
  kExt = 9,
  kMode = 10,
  kBuildId = 11
};

// remap-file-path.proto
enum class RemapFilePathEntry : Tag { kOrigId = 1, kRemapId = 2, kRemapType = 3 };
inline constexpr std::uint64_t kLinkedRemap = 0;
inline constexpr std::uint64_t kGhostRemap = 1;

// rseq.proto
enum class RseqEntry : Tag { kRseqAbiPointer = 1 };

// sk-inet.proto
enum class InetSkEntry : Tag {
  kIno = 2,
  kProto = 5,
  kState = 6,
  kSrcPort = 7,
  kDstPort = 8,
  kSrcAddr = 11,
  kDstAddr = 12,
  kOpts = 14,
  kIfname = 17,
  kShutdown = 19
};

// sk-opts.proto
enum class SkOptsEntry : Tag { kSoBoundDev = 15 };

// sk-packet.proto
enum class SkPacketEntry : Tag { kIdFor = 1, kLength = 2, kScm = 4 };
enum class ScmEntry : Tag { kRights = 2 };

// sk-unix.proto
enum class UnixSkEntry : Tag {
  kId = 1,
  kIno = 2,
  kType = 3,
  kState = 4,
  kPeer = 8,
  kName = 11,
  kFilePerms = 13,
  kNameDir = 14,
  kDeleted = 15
};

// tcp-stream.proto
enum class TcpStreamEntry : Tag {
  kInqLen = 1,
  kInqSeq = 2,
  kOutqLen = 3,
  kOutqSeq = 4,
  kUnsqLen = 12,
  kSndWnd = 14,
  kRcvWnd = 16,
  kRcvWup = 17
};

// time.proto
enum class Timeval : Tag { kTvSec = 1 };

// timerfd.proto
enum class TimerfdEntry : Tag {
  kClockid = 4,
  kTicks = 5,
  kSettimeFlags = 6,
  kVsec = 7,
  kVnsec = 8,
  kIsec = 9,
  kInsec = 10
};

// tty.proto
enum class TtyInfoEntry : Tag {
  kType = 2,
  kSid = 6,
  kPgrp = 7,
  kTermios = 9,
  kTermiosLocked = 10,
  kWinsize = 11
};
enum class TermiosEntry : Tag { kIflag = 1, kOflag, kCflag, kLflag, kLine, kIspeed, kOspeed, kCc };
enum class WinsizeEntry : Tag { kRow = 1, kCol, kXpixel, kYpixel };

// vma.proto
enum class VmaEntry : Tag {
  kStart = 1,
  kEnd = 2,
  kPgoff = 3,
  kShmid = 4,
  kProt = 5,
  kFlags = 6,
  kStatus = 7,
  kMadv = 9,
  kFdflags = 10
};

// What VmaEntry::kStatus says of an area: the VMA_ flags of CRIU's criu/include/image.h.
inline constexpr std::uint64_t kRegular = 0x1;
inline constexpr std::uint64_t kVdso = 0x8;
inline constexpr std::uint64_t kHeap = 0x20;
inline constexpr std::uint64_t kFilePrivate = 0x40;
inline constexpr std::uint64_t kFileShared = 0x80;
inline constexpr std::uint64_t kAnonymousShared = 0x100;
inline constexpr std::uint64_t kAnonymousPrivate = 0x200;
inline constexpr std::uint64_t kAioRing = 0x2000;
inline constexpr std::uint64_t kMemfd = 0x4000;
inline constexpr std::uint64_t kGuard = 0x10000;
inline constexpr std::uint64_t kNoProtWrite = 0x20000000;

}  // namespace ckpt::criu_image
