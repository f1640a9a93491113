#include "kernels/helper/spawn.h"

#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <sched.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <cstring>
#include <filesystem>
#include <memory>

#include "base/error.h"
#include "base/thread.h"
#include "kernels/helper/orders.h"

namespace hushring::helper {
namespace {

namespace fs = std::filesystem;

// By bare system calls, as for Intermediate::body. Linux has close_range from 5.9.
void closeAllBut(int kept) noexcept {
  if ((kept == 0 || syscall(SYS_close_range, 0, kept - 1, 0) == 0) && syscall(SYS_close_range, kept + 1, ~0U, 0) == 0)
    return;
  const long folder = syscall(SYS_openat, AT_FDCWD, "/proc/self/fd", O_RDONLY | O_DIRECTORY);
  alignas(dirent64) std::array<char, 4096> entries;
  for (long bytes = 0; (bytes = syscall(SYS_getdents64, folder, entries.data(), entries.size())) > 0;) {
    for (long at = 0; at < bytes;) {
      const auto& entry = reinterpret_cast<const dirent64&>(entries[at]);
      const std::optional<uint64_t> number = parseCount(entry.d_name);
      if (number && std::cmp_not_equal(*number, kept) && std::cmp_not_equal(*number, folder))
        syscall(SYS_close, *number);
      at += entry.d_reclen;
    }
  }
  syscall(SYS_close, folder);
}

// A process that has run exec is always seen by its parent's wait(). So the helper's parent is an intermediate process,
// which shares our memory, never runs exec and has no exit signal. It exits at once, unless the orphan would come back
// to us, as to the first process of a container. Then it stays until the helper has ended.
class Intermediate {
 public:
  Intermediate(std::vector<std::string> arguments, Descriptor socket)
      : arguments_(std::move(arguments)), socket_(std::move(socket)) {
    for (char** entry = environ; entry && *entry; ++entry) {
      const std::string_view text = *entry;
      if (!text.starts_with("HUSHRING_") && !text.starts_with("LD_PRELOAD=")) environment_.emplace_back(text);
    }
    argv_ = pointersTo(arguments_);
    envp_ = pointersTo(environment_);
    int reaper = 0;
    prctl(PR_GET_CHILD_SUBREAPER, &reaper);
    stays_ = reaper != 0 || getpid() == 1;

    sigset_t all;
    sigfillset(&all);
    const bool prepared = (posix_spawn_file_actions_init(&actions_) | posix_spawnattr_init(&attributes_)) == 0 &&
                          (posix_spawn_file_actions_adddup2(&actions_, socket_.get(), STDIN_FILENO) |
                           posix_spawn_file_actions_addopen(&actions_, STDOUT_FILENO, "/dev/null", O_WRONLY, 0) |
                           posix_spawn_file_actions_adddup2(&actions_, STDOUT_FILENO, STDERR_FILENO) |
                           posix_spawnattr_setsigmask(&attributes_, &all) |
                           posix_spawnattr_setflags(&attributes_, POSIX_SPAWN_SETSID | POSIX_SPAWN_SETSIGMASK)) == 0;
    if (!prepared) throw std::bad_alloc();
  }
  Intermediate(const Intermediate&) = delete;
  Intermediate& operator=(const Intermediate&) = delete;
  ~Intermediate() {
    posix_spawn_file_actions_destroy(&actions_);
    posix_spawnattr_destroy(&attributes_);
  }

  bool stays() const { return stays_; }

  // On a thread that blocks signals. The process borrows its thread-local storage, so it does nothing else meanwhile.
  void run() {
    const pid_t process = clone([](void* self) { return static_cast<Intermediate*>(self)->body(); },
                                stack_.data() + stack_.size(), CLONE_VM, this);
    if (process < 0) report(errno);
    socket_ = {};
    while (process > 0 && waitpid(process, nullptr, static_cast<int>(__WCLONE)) < 0 && errno == EINTR) continue;
  }

 private:
  static std::vector<char*> pointersTo(std::vector<std::string>& texts) {
    std::vector<char*> pointers(texts.size() + 1);
    for (size_t i = 0; i < texts.size(); ++i) pointers[i] = texts[i].data();
    return pointers;
  }

  // Bare system calls, since a preloaded library would take these descriptors for the host program's.
  int body() noexcept {
    closeAllBut(socketNumber_);
    pid_t helper = 0;
    const int error = posix_spawn(&helper, argv_[0], &actions_, &attributes_, argv_.data(), envp_.data());
    if (error != 0) report(error);
    if (error != 0 || !stays_) return 0;
    syscall(SYS_close, socketNumber_);
    prctl(PR_SET_NAME, "hushring parent");
    syscall(SYS_wait4, helper, nullptr, 0, nullptr);
    return 0;
  }

  void report(int error) const noexcept {
    Reply reply;
    std::array<char, 64> unknown{};
    std::string_view(strerror_r(error, unknown.data(), unknown.size()))
        .copy(reply.error.data(), reply.error.size() - 1);
    syscall(SYS_sendto, socketNumber_, &reply, sizeof reply, MSG_NOSIGNAL, nullptr, 0);
  }

  std::vector<std::string> arguments_, environment_;
  std::vector<char*> argv_, envp_;
  Descriptor socket_;
  const int socketNumber_ = socket_.get();
  bool stays_ = false;
  posix_spawn_file_actions_t actions_{};
  posix_spawnattr_t attributes_{};
  alignas(16) std::array<uint8_t, 128 << 10> stack_{};
};

}  // namespace

std::string findProgram() {
  Dl_info info{};
  link_map* object = nullptr;
  dladdr1(reinterpret_cast<void*>(&findProgram), &info, reinterpret_cast<void**>(&object), RTLD_DL_LINKMAP);
  const bool inLibrary = object && *object->l_name;
  std::error_code ignored;
  fs::path folder = fs::canonical(inLibrary ? object->l_name : "/proc/self/exe", ignored).parent_path();
  if (!inLibrary) {  // the command: installed, or in the build tree or a wheel
    const fs::path installed = (folder / HUSHRING_LIBRARY_FOLDER).lexically_normal();
    folder = fs::exists(installed / kProgramName, ignored) ? installed : folder.parent_path() / "lib";
  }
  const std::string path = folder / kProgramName;
  if (access(path.c_str(), X_OK) != 0) {
    throw Error(Error::kSystem, "cannot run the copy helper ", printable(path), ": ", describeErrno());
  }
  return path;
}

void spawn(std::vector<std::string> arguments, Descriptor socket) {
  const auto intermediate = std::make_shared<Intermediate>(std::move(arguments), std::move(socket));
  std::thread thread = startThread("hushring spawn", [intermediate] { intermediate->run(); });
  intermediate->stays() ? thread.detach() : thread.join();
}

}  // namespace hushring::helper
