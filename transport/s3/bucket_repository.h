#pragma once

#include "core/store/repository.h"
#include "transport/s3/bucket.h"

namespace ckpt::s3 {

/// The snapshots directly under `folder` in a bucket. It makes no request until it is asked
/// something. An object store cannot say who wrote a snapshot, so it trusts them all.
std::shared_ptr<Repository> bucket_repository(Pipeline& pipeline, Settings settings,
                                              const Bucket::Options& options, std::string folder);

}  // namespace ckpt::s3
