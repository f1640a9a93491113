// The engine that seals and opens in a kernel. Jobs wait in a mailbox in pinned memory until a worker takes them, and
// the engine's owner must launch the workers. docs/internals/kernels.md has the design.
#pragma once

#include "engine/engine.h"
#include "kernels/cuda_handles.h"

namespace hushring {

struct WorkerExit;

// Tells a worker when it may leave. It lies in pinned memory, and outlives the worker.
struct EndWord {
  uint32_t ended;  // set to 1 by a release store
};

// Positions in the mailbox's sequence of jobs. None ever falls or wraps, and finished <= claimed <= posted.
struct MailboxActivity {
  uint64_t posted = 0;
  uint64_t claimed = 0;   // workers have taken every job before this one
  uint64_t finished = 0;  // and have finished every job before this one
  size_t tickets = 0;     // that have not ended; with none, nobody waits for the jobs

  bool waiting() const { return claimed < posted; }
  bool idle() const { return finished == posted; }
};

// Whether there is a worker to take a job.
enum class Presence { kNone, kQueued, kRunning };

// One for each GPU. Only the constructor, the destructor, extendStaging, selfTest and the launches call CUDA.
class DeviceEngine final : public Engine {
 public:
  // Allocates, then loads the kernel and runs it once. Staging has poolBytes / kStagingSlotBytes slots, and at most
  // 65535 with its extensions. A worker has `blocks` blocks; 0 chooses an eighth of the multiprocessors.
  // `deviceStaging` is for chunks that are staged on the device, and must outlive the engine.
  DeviceEngine(int device, size_t poolBytes, unsigned blocks = 0, Bytes deviceStaging = {});
  // Every key must have been destroyed, and every worker told to exit.
  ~DeviceEngine() override;

  // Destroying a key that has been used posts a job, which wipes it from the GPU.
  std::unique_ptr<Key> prepare(const TrafficKey& key) override;
  std::optional<Ticket> start(Operation operation, const Key& key, const Chunk& chunk, unsigned ways) override;
  // On at most 256 MiB of device memory, or of host memory that is mapped at the same address.
  std::optional<Ticket> compute(const Arithmetic& arithmetic) override;
  std::unique_ptr<Key> prepare(const hear::Keys& keys) override;
  // On at most 256 MiB of codewords, in the same kinds of memory.
  std::optional<Ticket> start(const hear::Pass& pass, const Key* keys) override;
  [[nodiscard]] Outcome poll(Ticket ticket) override;
  bool cancel(Ticket ticket) noexcept override;
  unsigned width() const override;

  // Ends the ticket and returns true if no worker has started any of its jobs, and then none will touch their memory.
  // Otherwise the ticket goes on, and its worker finishes it. Never waits.
  bool recall(Ticket ticket) noexcept;
  // The most tickets that can be outstanding.
  size_t tickets() const;

  int device() const;
  Bytes staging() const;
  // Pins `stagingSlots` more slots, which lie beyond staging() and are numbered from its start. Each also raises the
  // limit on keys by two; the extra keys share the existing key slots by eviction.
  Bytes extendStaging(size_t stagingSlots);

  // Throws unless the kernel agrees with the host's AES-GCM, arithmetic and masks, and refuses a forgery. It launches
  // its own workers, allocates, and overwrites the first staging slots, so call it before staging is handed out.
  void selfTest();

  // Each launch is one CUDA call, on a stream of the engine's device, which must be current. Any number of workers
  // may be alive, and any of them takes any job.

  // Leaves once `end` is set and no job is left to claim.
  void launchWorker(cudaStream_t stream, EndWord& end);
  void launchWorker(cudaStream_t stream, const WorkerExit& exit, unsigned blocks);
  // Leaves once it has found no job for 200 us. Returns false, and launches nothing, while sweeping(). With 0 it has
  // width() blocks.
  bool launchSweeper(cudaStream_t stream, unsigned blocks = 0);
  // From the start of launchSweeper until that worker's last block leaves.
  bool sweeping() const noexcept;
  // A queued sweeper has yet to start, and so will find every job that was posted before this call.
  Presence sweeper() const noexcept;

  MailboxActivity activity() const noexcept;
  // Sleeps until activity().posted exceeds `posted`, or wake is called. For one thread at a time.
  void waitForPost(uint64_t posted) noexcept;
  // Ends the current waitForPost, or else the next.
  void wake() noexcept;

  // From now on start and poll throw `error`, or the one of an earlier call. cancel goes on working.
  void fail(const Error& error) noexcept;
  void throwIfFailed() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace hushring
