#include <fcntl.h>
#include <gmock/gmock.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <unistd.h>

#include "core/base/wait.h"
#include "core/job/kinds.h"
#include "core/os/socket_address.h"
#include "core/os/subprocess.h"
#include "core/os/unix_socket.h"
#include "core/resources/files/needed_files.h"
#include "tests/support/data.h"

namespace ckpt {
namespace {

TEST(JobFiles, AnOrdinaryUsersJobGetsNoFileThroughALink) {
  const Scratch scratch;
  scratch.put("secret", "");
  std::filesystem::create_symlink(scratch / "secret", scratch / "mine");
  const std::vector<HeldFile> held = find_held_files(std::vector{::getpid()}, {});
  Monitor monitor;
  Pipeline pipeline(monitor, 1);
  Manifest manifest{.processes = {{.pid = 1, .uid = 1000}},
                    .needed_files = describe_needed_files(pipeline, held, {})};
  const auto restored = [&] { check_restored_files(manifest, {::getpid()}, "/none"); };
  EXPECT_EQ(failure_of(restored), "");

  manifest.needed_files = {{scratch / "mine"}};
  EXPECT_THAT(unusable_files(pipeline, manifest, false).at(0).message,
              testing::HasSubstr("symbolic link"));
  manifest.needed_files = describe_needed_files(pipeline, held, {});
  const UniqueFd slipped_in = open_file(scratch / "mine", O_RDONLY);
  EXPECT_THAT(failure_of(restored), testing::HasSubstr("secret"));
}

std::vector<std::string> messages_of(const Blockers& blockers) {
  std::vector<std::string> messages;
  for (const Blocker& blocker : blockers.list()) messages.push_back(blocker.message);
  return messages;
}

TEST(Resources, ASurveyTellsAttachmentsFromFiles) {
  const Scratch scratch;
  const UniqueFd log = open_file(scratch / "log", O_WRONLY | O_CREAT | O_APPEND);
  const UniqueFd data = open_file(scratch / "data", O_RDWR | O_CREAT);
  ASSERT_EQ(::flock(data.get(), LOCK_EX), 0);
  std::array<int, 2> ends{};
  ASSERT_EQ(::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()), 0);
  const UniqueFd ours(ends[0]);
  const UniqueFd theirs(ends[1]);
  const Subprocess job({.command = {"sleep", "30"},
                        .descriptors = {{1, log.get()}, {3, data.get()}, {4, theirs.get()}},
                        .own_session = true});
  // Until then, exec may still be closing descriptors.
  poll_until([&] { return !command_of(job.pid()).empty(); }, "the job", {});

  const JobResources resources = survey_resources({job.pid()});
  EXPECT_THAT(dump_subject_of(resources).external,
              testing::ElementsAre(testing::StartsWith("unix[")));
  EXPECT_THAT(resources.attachments,
              testing::Contains(testing::Field(&Attachment::id, (scratch / "log").string())));
  const auto named = [&](const char* name) {
    return testing::Field(&HeldFile::path, (scratch / name).string());
  };
  EXPECT_THAT(resources.files, testing::Not(testing::Contains(named("log"))));
  EXPECT_THAT(resources.files, testing::Contains(testing::AllOf(
                                   named("data"), testing::Field(&HeldFile::is_locked, true))));

  std::filesystem::create_hard_link(scratch / "log", scratch / "other");
  std::filesystem::remove(scratch / "log");
  JobResources later = survey_resources({job.pid()});
  later.descriptors[0].files.push_back({8, O_RDWR, "/dev/infiniband/uverbs0"});
  later.descriptors[0].files.push_back({9, O_RDWR, "anon_inode:[io_uring]"});
  Blockers blockers;
  check_for_save(later, {}, blockers);
  EXPECT_THAT(messages_of(blockers),
              testing::ElementsAre(testing::HasSubstr("the RDMA device"),
                                   testing::HasSubstr("an io_uring (fd 9)"),
                                   testing::HasSubstr("log, which was deleted")));
}

std::vector<std::string> restore_blockers(Kinds kinds, Snapshot& snapshot, Namespaces::Plan& plan) {
  Blockers blockers;
  Monitor monitor;
  Pipeline pipeline(monitor, 1);
  std::vector<Blocker> warnings;
  RebuildReport report;
  for_each_kind(kinds, &kinds::Kind::check_restore,
                kinds::RestoreCheck{{pipeline,
                                     snapshot,
                                     snapshot.manifest,
                                     {},
                                     Original::kIsGone,
                                     {.clock = true},
                                     warnings,
                                     report,
                                     [](pid_t) { return false; }},
                                    blockers,
                                    plan});
  return messages_of(blockers);
}

std::vector<std::string> listener_blockers(std::vector<Listener> listeners) {
  Snapshot snapshot{{.listeners = std::move(listeners)}};
  Namespaces::Plan plan;
  return restore_blockers(std::array{&kinds::kListeners}, snapshot, plan);
}

UniqueFd socket_named(const Listener& at) {
  UniqueFd socket(::socket(AF_UNIX, at.type | SOCK_CLOEXEC, 0));
  sockaddr_un address{.sun_family = AF_UNIX};
  at.address.copy(&address.sun_path[1], at.address.size(), 1);
  EXPECT_EQ(::bind(socket.get(), reinterpret_cast<sockaddr*>(&address),
                   sizeof address.sun_family + at.address.size()),
            0);
  return socket;
}

TEST(Resources, AnAbstractNameIsTakenOnlyByASocketOfItsType) {
  const std::string name = "@ckpt-" + random_id() + std::string(2, '\0');
  const Listener stream{name, 0, SOCK_STREAM};
  const Listener datagram{name, 0, SOCK_DGRAM};
  const auto is_in_use = testing::ElementsAre(testing::HasSubstr("which is in use"));
  UniqueFd rival = socket_named(stream);
  EXPECT_THAT(listener_blockers({stream}), is_in_use);
  ASSERT_EQ(::listen(rival.get(), 1), 0);
  EXPECT_THAT(listener_blockers({stream}), is_in_use);
  EXPECT_THAT(listener_blockers({datagram, {name + "x", 0, SOCK_STREAM}}), testing::IsEmpty());

  // A connection that it has accepted shows the name, and does not keep it.
  SocketAddress address{};
  socklen_t size = sizeof address;
  ::getsockname(rival.get(), &address.any, &size);
  const UniqueFd client(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  ASSERT_EQ(::connect(client.get(), &address.any, size), 0);
  const UniqueFd accepted = accept_from(rival.get());
  rival = socket_named(datagram);
  EXPECT_THAT(listener_blockers({stream}), testing::IsEmpty());
  EXPECT_THAT(listener_blockers({datagram}), is_in_use);
}

// A restore starts CRIU beside its checks, and a new process has all our descriptors for a moment.
TEST(Resources, AFreeNameIsFoundFreeWhileProgramsStart) {
  const std::vector<Listener> wanted(50, {"@ckpt-" + random_id(), 0, SOCK_STREAM});
  const std::jthread starter([](const std::stop_token& stop) {
    while (!stop.stop_requested()) Subprocess({.command = {"true"}}).wait(std::chrono::seconds(30));
  });
  for (int round = 0; round < 20; ++round)
    ASSERT_THAT(listener_blockers(wanted), testing::IsEmpty());
}

TEST(Resources, ARestoreHearsOfEveryBlockerAndAvoidsTakenPids) {
  const Scratch scratch;
  const UniqueFd rival = listen_in(scratch.path(), "socket");
  Snapshot snapshot;
  snapshot.manifest = {
      .host = {.cpu_features = {"imaginary"}},
      .processes = {{.pid = ::getpid(), .command = command_of(::getpid())}},
      .attachments = {{Attachment::Kind::kLog, ::getpid(), 1, O_WRONLY, scratch / "gone/log"}},
      .needed_files = {{scratch / "weights"}},
      .listeners = {{scratch / "socket", 0, SOCK_STREAM}}};
  Namespaces::Plan plan;
  using testing::HasSubstr;
  EXPECT_THAT(
      restore_blockers(all_kinds(), snapshot, plan),
      testing::ElementsAre(HasSubstr("lacks imaginary"), HasSubstr("still running"),
                           HasSubstr("socket, which is in use"),
                           HasSubstr("weights, which is missing"), HasSubstr("log is missing")));
  EXPECT_THAT(plan.free_pids, testing::ElementsAre(::getpid()));
}

}  // namespace
}  // namespace ckpt
