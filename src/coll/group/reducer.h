// Something outside a group that combines masked codewords with no key: an aggregator, or another vendor's CollNet.
#pragma once

#include "coll/group/pipe.h"

namespace hushring {

// Takes one message from every member of a rail, and returns their combination to each. A schedule addresses it as a
// peer beyond the last rank. Its calls are Pipe's, with a direction.
class Reducer {
 public:
  enum Direction { kContribution, kTotal };

  virtual ~Reducer() = default;

  [[nodiscard]] virtual bool post(Direction direction, const Message& message) = 0;
  virtual std::optional<uint64_t> poll(Direction direction) = 0;
  // Takes no cause, since the reducer is not trusted and a cause may depend on the data.
  virtual void abort() noexcept = 0;
};

class ReducerPipe final : public Pipe {
 public:
  ReducerPipe(std::shared_ptr<Reducer> reducer, Reducer::Direction direction)
      : reducer_(std::move(reducer)), direction_(direction) {}

  bool post(const Message& message) override {
    if (!message.masked || !message.masked->holds({message.data, message.bytes})) {
      throw Error(Error::kInternal, "only the masker's own memory may go to a reducer");
    }
    return reducer_->post(direction_, message);
  }
  std::optional<uint64_t> poll() override { return reducer_->poll(direction_); }
  void abort(const Error&) override { reducer_->abort(); }
  Control* control() override { return nullptr; }
  bool needsPeerMonitor() override { return false; }

 private:
  const std::shared_ptr<Reducer> reducer_;
  const Reducer::Direction direction_;
};

}  // namespace hushring
