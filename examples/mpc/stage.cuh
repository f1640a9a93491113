// One GPU of one party, and arithmetic on the secret matrices that it holds shares of.
#pragma once

#include <hushring/mpc.hpp>
#include <memory>

#include "dealer.h"
#include "model.h"

namespace mpc = hushring::mpc;

inline void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

struct Matrix {
  Share* data() const { return memory.get(); }
  int size() const { return rows * columns; }

  int rows = 0, columns = 0;
  std::shared_ptr<Share> memory;
};

// out = x + sign * y / 2^bits
__global__ void addKernel(Share* out, const Share* x, Share sign, const Share* y, int bits, int party, int count) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) out[i] = x[i] + sign * truncate(y[i], bits, party);
}

// Both parties know e = x - a and f = y - b, and xy = ab + eb + af + ef.
__global__ void beaverKernel(Share* out, Product product, const Share* triple, const Share* opened, int party) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= product.size()) return;
  const Share *a = triple, *b = a + product.leftSize(), *ab = b + product.rightSize();
  const Share *e = opened, *f = e + product.leftSize();
  const Share xy = ab[i] + product.entry(e, b, i) + product.entry(a, f, i) + (party ? 0 : product.entry(e, f, i));
  out[i] = truncate(xy, kFractionBits, party);
}

// The same stage of the other party makes the same calls. The calling thread must have selected the stage.
class Stage {
 public:
  Stage(mpc::Party& party, int index) : party_(party.number()), gpu_(party.gpu(index)) {
    select();
    for (cudaStream_t* each : {&compute, &copies}) check(cudaStreamCreateWithFlags(each, cudaStreamNonBlocking));
    lane_ = party.lane(index, compute);
  }

  int gpu() const { return gpu_; }
  void select() const { check(cudaSetDevice(gpu_)); }
  void synchronize() const {
    for (const cudaStream_t stream : {compute, copies}) check(cudaStreamSynchronize(stream));
  }

  Matrix allocate(int rows, int columns) const {
    Share* memory = nullptr;
    check(cudaMallocAsync(&memory, rows * columns * sizeof(Share), compute));
    return {rows, columns, {memory, [stream = compute](Share* old) { cudaFreeAsync(old, stream); }}};
  }

  // The owner's share is the value and the other's is zero. That is safe, as only masked shares are ever sent.
  Matrix input(int owner, const Values& values, int columns) const {
    std::vector<Share> shares(values.size());
    if (party_ == owner) std::transform(values.begin(), values.end(), shares.begin(), encode);
    const Matrix x = allocate(shares.size() / columns, columns);
    check(cudaMemcpyAsync(x.data(), shares.data(), x.size() * sizeof(Share), cudaMemcpyHostToDevice, compute));
    return x;
  }

  Values reveal(const Matrix& x) const {
    const Matrix opened = open(x);
    std::vector<Share> sums(x.size());
    check(cudaMemcpyAsync(sums.data(), opened.data(), x.size() * sizeof(Share), cudaMemcpyDeviceToHost, compute));
    synchronize();
    Values values(sums.size());
    std::transform(sums.begin(), sums.end(), values.begin(), decode);
    return values;
  }

  // x + sign * y / 2^bits
  Matrix add(const Matrix& x, int sign, const Matrix& y, int bits = 0) const {
    const Matrix out = allocate(x.rows, x.columns);
    add(out.data(), x, sign, y.data(), bits);
    return out;
  }

  Matrix multiply(const Matrix& x, const Matrix& y, Product::Kind kind = Product::kMatrix) const {
    const bool left = kind == Product::kLeftTransposed, right = kind == Product::kRightTransposed;
    const Product product{kind, left ? x.columns : x.rows, left ? x.rows : x.columns, right ? y.rows : y.columns};
    const Matrix triple = allocate(1, x.size() + y.size() + product.size());
    auto dealt = mpc::buffer(lane_, triple.data(), triple.size());
    dealt.receive(kDealer);
    order(product);
    dealt.join();

    const Matrix masked = allocate(1, x.size() + y.size()), out = allocate(product.rows, product.columns);
    add(masked.data(), x, -1, triple.data());
    add(masked.data() + x.size(), y, -1, triple.data() + x.size());
    const Matrix opened = open(masked);
    beaverKernel<<<blocks(out), kThreads, 0, compute>>>(out.data(), product, triple.data(), opened.data(), party_);
    check(cudaGetLastError());
    return out;
  }

  void dismissDealer() const { order({}); }

  cudaStream_t compute, copies;  // the second is for copies to other GPUs

 private:
  static constexpr int kThreads = 64;
  static int blocks(const Matrix& x) { return (x.size() + kThreads - 1) / kThreads; }

  void add(Share* out, const Matrix& x, int sign, const Share* y, int bits = 0) const {
    addKernel<<<blocks(x), kThreads, 0, compute>>>(out, x.data(), sign, y, bits, party_, x.size());
    check(cudaGetLastError());
  }

  void order(const Product& product) const {
    if (party_ != 0) return;
    auto message = mpc::buffer(lane_, &product, 1);
    message.transmit(kDealer);
    message.join();
  }

  // Both parties learn x. The shares cross in both directions at once, from GPU to GPU.
  Matrix open(const Matrix& x) const {
    const Matrix theirs = allocate(x.rows, x.columns);
    auto out = mpc::buffer(lane_, x.data(), x.size());
    auto in = mpc::buffer(lane_, theirs.data(), theirs.size());
    out.transmit(1 - party_);
    in.receive(1 - party_);
    out.join();
    in.join();
    return add(x, 1, theirs);
  }

  int party_, gpu_;
  mpc::Lane lane_;
};
