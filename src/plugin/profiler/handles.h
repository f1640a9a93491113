// What the hook must know of an event when NCCL names it again, by the one handle that the event has.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <optional>

namespace hushring::plugin::profiler {

// It fits into a handle or a context, with bits set that no address has. So it needs no memory and cannot dangle,
// though NCCL names a collective long after it has stopped it, and hands it to other processes.
struct Note {
  static constexpr uint64_t kTag = uint64_t{0xa5c3} << 48;

  static std::optional<Note> in(const void* handle) {
    const auto bits = reinterpret_cast<uint64_t>(handle);
    if (bits >> 48 != kTag >> 48) return std::nullopt;
    return Note{static_cast<uint16_t>(bits >> 32), static_cast<uint32_t>(bits)};
  }
  void* handle() const { return reinterpret_cast<void*>(kTag | uint64_t{comm} << 32 | launch); }

  uint16_t comm = 0;  // from 1; in an event's note, only if that is an open operation
  uint32_t launch = 0;
};

// An event that the site's profiler has given a handle keeps that, so that nothing of the site's depends on us, and its
// note goes here. A note may be lost or mistaken, which only makes a worker leave early or late.
class NotesByHandle {
 public:
  void put(const void* handle, Note note) {
    Entry& entry = entryOf(handle);
    entry.note.store(note.handle(), std::memory_order_relaxed);
    entry.handle.store(handle, std::memory_order_release);
  }
  std::optional<Note> find(const void* handle) {
    if (const std::optional<Note> own = Note::in(handle); own || !handle) return own;
    const Entry& entry = entryOf(handle);
    if (entry.handle.load(std::memory_order_acquire) != handle) return std::nullopt;
    return Note::in(entry.note.load(std::memory_order_relaxed));
  }
  void erase(const void* handle) { entryOf(handle).handle.compare_exchange_strong(handle, nullptr); }

 private:
  static constexpr unsigned kIndexBits = 15;

  struct Entry {
    std::atomic<const void*> handle, note;
  };

  Entry& entryOf(const void* handle) {
    return entries_[reinterpret_cast<uint64_t>(handle) * 0x9e3779b97f4a7c15 >> (64 - kIndexBits)];
  }

  std::array<Entry, 1 << kIndexBits> entries_{};
};

}  // namespace hushring::plugin::profiler
