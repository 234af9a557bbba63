#include "tests/sim/device.h"

#include <sys/mman.h>

#include <cstring>
#include <numeric>
#include <thread>
#include <utility>

#include "tests/sim/preemption.h"
#include "tests/sim/sim_gpu.h"

namespace sim {
namespace {

constexpr std::uint64_t kAddressSpace = std::uint64_t{64} << 30U;
// Ranks that wait for each other would spend most of their time on waking more often.
constexpr useconds_t kPollMicroseconds = 500;

std::filesystem::path file_of(const Device& owner) {
  return memory_file(owner.places[owner.first_gpu], identity_of("self"));
}

std::pair<Address, std::uint64_t> range_in(const std::map<Address, std::uint64_t>& ranges,
                                           Address address) {
  const auto next = ranges.upper_bound(address);
  if (next == ranges.begin() || address - std::prev(next)->first >= std::prev(next)->second)
    return {};
  return *std::prev(next);
}

}  // namespace

Device* device = nullptr;
bool is_initialized = false;

Device::Device(unsigned gpu) : first_gpu(gpu), places(number("seen", gpu_count())) {
  std::iota(places.begin(), places.end(), 0);
  open();
  preemption::make_context(control_device);
  serve_checkpoints(*this);
}

std::unique_lock<std::mutex> Device::wait_until_running() {
  std::unique_lock lock(mutex);
  unlocked.wait(lock, [this] { return state == kRunning; });
  return lock;
}

int Device::allocate(Address* address, std::uint64_t bytes) {
  if (address == nullptr || bytes == 0) return kInvalidValue;
  if (bytes > free_bytes(places[first_gpu])) return kOutOfMemory;
  plain_ranges[*address = kPlainBase + plain_bytes] = bytes;
  fit_plain_memory();
  return kOk;
}

bool Device::free(Address address) {
  if (const auto range = managed.extract(address))
    return ::munmap(std::bit_cast<void*>(address), range.mapped()) == 0;
  if (plain_ranges.erase(address) == 0) return false;
  fit_plain_memory();
  return true;
}

void Device::fit_plain_memory() {
  const auto last = plain_ranges.rbegin();
  plain_bytes =
      plain_ranges.empty() ? 0 : (last->first + last->second - kPlainBase + 511) / 512 * 512;
  std::filesystem::resize_file(file_of(*this), plain_bytes);
}

std::pair<Address, std::uint64_t> Device::plain_range(Address address) const {
  return range_in(plain_ranges, address);
}

bool Device::is_pinned(Address address) const { return range_in(pinned, address).second > 0; }

bool Device::is_managed(Address address) const { return range_in(managed, address).second > 0; }

std::span<char> Device::reach(Address address, int gpu) {
  if (const auto [start, bytes] = plain_range(address); bytes > 0)
    return {plain + (address - kPlainBase), start + bytes - address};
  for (const auto* on_host : {&pinned, &managed}) {
    if (const auto [start, bytes] = range_in(*on_host, address); bytes > 0)
      return {std::bit_cast<char*>(address), start + bytes - address};
  }
  const auto* entry = mapped.mapping_at(address);
  if (entry != nullptr && entry->second.gpus.contains(gpu)) {
    const Physical& memory = *entry->second.memory;
    return std::span(memory.data, memory.bytes).subspan(address - entry->first);
  }
  fault = kIllegalAddress;
  return {};
}

void Device::copy(Address to, Address from, std::uint64_t bytes, int gpu, int from_gpu) {
  for (std::uint64_t done = 0; done < bytes && fault == kOk;) {
    const std::span<char> target = reach(to + done, gpu);
    const std::span<char> source = reach(from + done, from_gpu);
    const std::size_t size = std::min({target.size(), source.size(), bytes - done});
    std::copy_n(source.begin(), size, target.begin());
    done += size;
  }
}

std::atomic_ref<std::uint32_t> Device::word_at(Address address, int gpu) {
  static std::uint32_t nowhere = 0;
  nowhere = ~0U;
  const std::span<char> found = reach(address, gpu);
  return std::atomic_ref(found.empty() ? nowhere : *reinterpret_cast<std::uint32_t*>(found.data()));
}

void Device::enqueue(void* stream, Work work) {
  if (work.is_awaited) {
    if (std::exchange(last_awaited_, last_work + 1) == 0)
      std::thread(&Device::run_awaited_work, this).detach();
    has_awaited_work_.notify_one();
  }
  queued[++last_work] = {stream, std::move(work)};
}

bool Device::run_up_to(std::uint64_t number) {
  std::set<void*> held_up;
  for (auto entry = queued.begin(); entry != queued.end() && entry->first <= number;) {
    const auto& [stream, work] = entry->second;
    if (fault == kOk && (held_up.contains(stream) || (work.can_run && !work.can_run()))) {
      held_up.insert(stream);
      ++entry;
      continue;
    }
    if (fault == kOk) work.run();
    entry = queued.erase(entry);
  }
  return has_run(number);
}

int Device::finish() {
  for (const std::uint64_t number = last_work; !run_up_to(number) || state != kRunning;) {
    mutex.unlock();
    ::usleep(kPollMicroseconds);
    mutex.lock();
  }
  return fault;
}

void Device::run_awaited_work() {
  for (;; ::usleep(kPollMicroseconds)) {
    std::unique_lock lock(mutex);
    has_awaited_work_.wait(lock, [this] { return !has_run(last_awaited_); });
    run_up_to(last_awaited_);
  }
}

void Device::count_context(bool is_counted) const {
  const std::string counted = file_of(*this);
  const std::string idle = counted + ".idle";
  ::rename((is_counted ? idle : counted).c_str(), (is_counted ? counted : idle).c_str());
}

void Device::open() {
  control_device = open_control_device();
  const int fd = ::open(file_of(*this).c_str(), O_RDWR | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
  if (fd < 0 || ::ftruncate(fd, static_cast<off_t>(plain_bytes)) != 0) std::abort();
  plain =
      static_cast<char*>(::mmap(nullptr, kAddressSpace, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0));
  ::close(fd);
  for (Physical* memory : mapped.all()) memory->open(places[memory->properties.gpu]);
}

void Device::close() {
  for (Physical* memory : mapped.all()) memory->close();
  ::munmap(plain, kAddressSpace);
  ::unlink(file_of(*this).c_str());
  if (control_device >= 0) ::close(control_device);
}

std::vector<std::span<char>> Device::segments() const {
  std::vector<std::span<char>> all = {{plain, plain_bytes}};
  for (const Physical* memory : mapped.all()) all.emplace_back(memory->data, memory->bytes);
  return all;
}

}  // namespace sim
