// Secret layers, and a training step in which the stages work on different microbatches at once.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <deque>
#include <future>
#include <thread>

#include "split.h"
#include "stage.cuh"

[[noreturn]] inline void die(const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  std::_Exit(1);  // the other parties notice, and fail too
}

// Calls body(0) to body(count - 1), each on a thread of its own.
template <class Body>
void inParallel(int count, Body body) {
  std::vector<std::thread> threads;
  for (int index = 0; index < count; ++index) {
    threads.emplace_back([&body, index] {
      try {
        body(index);
      } catch (const std::exception& error) {
        die(error);
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
}

class Layer {
 public:
  Layer(const Stage& stage, int index, const Values& initial)
      : stage_(stage), index_(index), weights_(stage.input(0, initial, kWidths[index + 1])), next_(weights_) {}

  Matrix forward(int microbatch, const Matrix& x) {
    x_[microbatch] = x;
    const Matrix z = z_[microbatch] = stage_.multiply(x, weights_);
    return last() ? z : stage_.add(z, 1, stage_.multiply(z, z, Product::kElementwise), 2);
  }

  // From the loss's gradient at the output to that at the input.
  Matrix backward(int microbatch, Matrix error) {
    if (!last()) error = stage_.add(error, 1, stage_.multiply(error, z_[microbatch], Product::kElementwise), 1);
    next_ = stage_.add(next_, -1, stage_.multiply(x_[microbatch], error, Product::kLeftTransposed), kRateBits);
    return index_ > 0 ? stage_.multiply(error, weights_, Product::kRightTransposed) : Matrix();
  }

  void endStep() { weights_ = next_; }
  Values reveal() const { return stage_.reveal(weights_); }

 private:
  bool last() const { return index_ == kLayers - 1; }

  const Stage& stage_;
  int index_;
  Matrix weights_, next_, x_[kMicrobatches], z_[kMicrobatches];
};

// Takes one step's microbatches from a stage's GPU to a neighbour's, while both go on computing.
class Handoff {
 public:
  Handoff(const Stage& from, const Stage& to, int width) : from_(from), to_(to) {
    to.select();
    for (Slot& slot : slots_) slot.target = to.allocate(kRows, width);
    to.synchronize();
    from.select();
    for (Slot& slot : slots_) check(cudaEventCreateWithFlags(&slot.event, cudaEventDisableTiming));
  }
  ~Handoff() {
    for (Slot& slot : slots_) cudaEventDestroy(slot.event);
  }

  void put(int microbatch, const Matrix& x) {
    Slot& slot = slots_[microbatch];
    slot.source = x;
    check(cudaEventRecord(slot.event, from_.compute));
    check(cudaStreamWaitEvent(from_.copies, slot.event));
    check(cudaMemcpyPeerAsync(slot.target.data(), to_.gpu(), x.data(), from_.gpu(), x.size() * sizeof(Share),
                              from_.copies));
    check(cudaEventRecord(slot.event, from_.copies));
    slot.enqueued.set_value();
  }

  Matrix take(int microbatch) {
    Slot& slot = slots_[microbatch];
    slot.enqueued.get_future().wait();
    check(cudaStreamWaitEvent(to_.compute, slot.event));
    return slot.target;
  }

 private:
  struct Slot {
    Matrix source, target;  // source is kept until its copy has ended
    cudaEvent_t event;
    std::promise<void> enqueued;
  };

  const Stage &from_, &to_;
  Slot slots_[kMicrobatches];
};

// Party 0 brings the inputs and the first weights, and party 1 the labels.
class Pipeline {
 public:
  Pipeline(const std::vector<Stage>& stages, const Split& split, const Problem& problem)
      : stages_(stages), split_(split) {
    for (size_t s = 0; s < stages.size(); ++s) {
      stages[s].select();
      for (int l = split[s]; l < split[s + 1]; ++l) layers_.emplace_back(stages[s], l, problem.weights[l]);
    }
    for (const Values& y : problem.labels) labels_.push_back(stages.back().input(1, y, kWidths[kLayers]));
    stages.front().select();
    for (const Values& x : problem.inputs) inputs_.push_back(stages.front().input(0, x, kWidths[0]));
  }

  // Every microbatch goes forward, then every one backward, and then the weights change.
  void step() {
    const int last = static_cast<int>(stages_.size()) - 1;
    std::deque<Handoff> up, down;
    for (int s = 0; s < last; ++s) {
      up.emplace_back(stages_[s], stages_[s + 1], kWidths[split_[s + 1]]);
      down.emplace_back(stages_[s + 1], stages_[s], kWidths[split_[s + 1]]);
    }
    inParallel(last + 1, [&](int s) {
      stages_[s].select();
      Matrix outputs[kMicrobatches];
      for (int m = 0; m < kMicrobatches; ++m) {
        outputs[m] = s == 0 ? inputs_[m] : up[s - 1].take(m);
        for (int l = split_[s]; l < split_[s + 1]; ++l) outputs[m] = layers_[l].forward(m, outputs[m]);
        if (s < last) up[s].put(m, outputs[m]);
      }
      for (int m = 0; m < kMicrobatches; ++m) {
        Matrix error = s == last ? stages_[s].add(outputs[m], -1, labels_[m]) : down[s].take(m);
        for (int l = split_[s + 1] - 1; l >= split_[s]; --l) error = layers_[l].backward(m, error);
        if (s > 0) down[s - 1].put(m, error);
      }
      for (int l = split_[s]; l < split_[s + 1]; ++l) layers_[l].endStep();
      stages_[s].synchronize();
    });
  }

  Weights reveal() const {
    Weights weights;
    for (size_t s = 0; s < stages_.size(); ++s) {
      stages_[s].select();
      for (int l = split_[s]; l < split_[s + 1]; ++l) weights.push_back(layers_[l].reveal());
    }
    return weights;
  }

 private:
  const std::vector<Stage>& stages_;
  Split split_;
  std::vector<Layer> layers_;
  std::vector<Matrix> inputs_, labels_;
};
