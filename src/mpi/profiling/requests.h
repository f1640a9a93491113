// Our requests. The program holds a generalized request for each, which only lends its handle: it never completes while
// the program has it, and MPI's completion calls are not left to wait for it.
#pragma once

#include <exception>

#include "mpi/profiling/reduction.h"

namespace hushring::mpi {

class Request {
 public:
  // Starts the reduction unless it is persistent, and returns the handle for the program.
  static MPI_Request create(std::shared_ptr<Communicator> communicator, std::shared_ptr<Team> team, const Call& call,
                            bool persistent);
  static bool anyExists();
  // Null for one of MPI's own.
  static Request* find(MPI_Request handle);

  Request(std::shared_ptr<Communicator> communicator, std::shared_ptr<Team> team, const Call& call, bool persistent)
      : communicator_(std::move(communicator)), reduction_(std::move(team), call), persistent_(persistent) {}

  bool active() const { return state_ != State::kInactive; }
  // Whether the reduction is over, well or badly. True while it is inactive.
  bool ended(bool waits) noexcept;

  // These return MPI's error codes, after calling the handler.
  int start();
  // For one that has ended: makes it inactive, or frees it and clears the handle.
  int complete(MPI_Request& handle);
  int free(MPI_Request& handle);

 private:
  enum class State { kInactive, kRunning, kEnded };

  int misuse() const;

  const std::shared_ptr<Communicator> communicator_;
  Reduction reduction_;
  const bool persistent_;
  State state_ = State::kInactive;
  std::exception_ptr failure_;
};

}  // namespace hushring::mpi
