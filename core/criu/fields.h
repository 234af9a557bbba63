#pragma once

#include <protozero/types.hpp>

// The fields that ckpt uses of CRIU's messages. Each enum is a message in the named file of CRIU's
// images/ folder, and both keep CRIU's names.
namespace ckpt::criu_image {

using Tag = protozero::pbf_tag_type;

// core.proto
enum class CoreEntry : Tag { kThreadCore = 5 };
enum class ThreadCoreEntry : Tag { kRseqEntry = 15 };

// fdinfo.proto
enum class FileEntry : Tag { kType = 1, kId = 2, kReg = 3, kIsk = 4, kUsk = 16, kMemfd = 20 };
enum class FdinfoEntry : Tag { kId = 1 };

// img-streamer.proto
enum class ImgStreamerRequestEntry : Tag { kFilename = 1 };
enum class ImgStreamerReplyEntry : Tag { kExists = 1 };

// memfd.proto
enum class MemfdFileEntry : Tag { kInodeId = 5 };
enum class MemfdInodeEntry : Tag { kShmid = 5, kInodeId = 7 };

// mm.proto
enum class MmEntry : Tag { kVmas = 14 };

// pagemap.proto
enum class PagemapHead : Tag { kPagesId = 1 };
enum class PagemapEntry : Tag {
  kVaddr = 1,
  kCompatNrPages = 2,
  kInParent = 3,
  kFlags = 4,
  kNrPages = 5
};

// pstree.proto
enum class PstreeEntry : Tag { kPid = 1, kPgid = 3, kSid = 4 };

// regfile.proto
enum class RegFileEntry : Tag { kName = 6 };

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
  kShutdown = 19
};

// sk-packet.proto
enum class SkPacketEntry : Tag { kIdFor = 1, kLength = 2, kScm = 4 };

// sk-unix.proto
enum class UnixSkEntry : Tag { kId = 1, kIno = 2, kPeer = 8 };

// tcp-stream.proto
enum class TcpStreamEntry : Tag { kInqSeq = 2, kOutqLen = 3, kOutqSeq = 4 };

// tty.proto
enum class TtyInfoEntry : Tag { kType = 2, kSid = 6, kPgrp = 7 };

// vma.proto
enum class VmaEntry : Tag {
  kStart = 1,
  kEnd = 2,
  kPgoff = 3,
  kShmid = 4,
  kProt = 5,
  kFlags = 6,
  kStatus = 7
};

}  // namespace ckpt::criu_image
