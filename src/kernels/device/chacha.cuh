// ChaCha20's block function (RFC 8439, section 2.3). It uses no table, so it leaves shared memory's bandwidth alone.
#pragma once

#include "kernels/device/group.cuh"

namespace hushring::device {

// The four rows of the state: constants, two of key, and the block counter with the nonce.
struct ChaChaState {
  uint4 rows[4];

  __device__ ChaChaState(const uint4* key, uint4 counterAndNonce)
      : rows{{0x61707865, 0x3320646e, 0x79622d32, 0x6b206574}, key[0], key[1], counterAndNonce} {}

  // The 64 bytes of keystream, made by one thread.
  __device__ ChaChaState block() const {
    ChaChaState state = *this;
    auto& [a, b, c, d] = state.rows;
#pragma unroll 2
    for (unsigned round = 0; round < kRounds; round += 2) {
      quarterRound(a.x, b.x, c.x, d.x);
      quarterRound(a.y, b.y, c.y, d.y);
      quarterRound(a.z, b.z, c.z, d.z);
      quarterRound(a.w, b.w, c.w, d.w);
      quarterRound(a.x, b.y, c.z, d.w);
      quarterRound(a.y, b.z, c.w, d.x);
      quarterRound(a.z, b.w, c.x, d.y);
      quarterRound(a.w, b.x, c.y, d.z);
    }
#pragma unroll
    for (unsigned i = 0; i < 4; ++i) {
      uint4& row = state.rows[i];
      row = {row.x + rows[i].x, row.y + rows[i].y, row.z + rows[i].z, row.w + rows[i].w};
    }
    return state;
  }

  // For a whole warp whose lanes have the same state. Returns column (lane mod 4) of the block. With a column in each
  // lane, a lone block takes a third of the instructions.
  __device__ uint4 blockColumn() const {
    const unsigned lane = Group::thread() % 4;
    const auto pick = [&](uint4 row) { return lane == 0 ? row.x : lane == 1 ? row.y : lane == 2 ? row.z : row.w; };
    const uint4 input = {pick(rows[0]), pick(rows[1]), pick(rows[2]), pick(rows[3])};
    uint4 v = input;
    const auto roundThenShift = [&](unsigned step) {
      quarterRound(v.x, v.y, v.z, v.w);
      v = {v.x, __shfl_sync(~0U, v.y, lane + step, 4), __shfl_sync(~0U, v.z, lane + 2, 4),
           __shfl_sync(~0U, v.w, lane + 4 - step, 4)};
    };
#pragma unroll 1
    for (unsigned round = 0; round < kRounds; round += 2) {
      roundThenShift(1);
      roundThenShift(3);
    }
    return {v.x + input.x, v.y + input.y, v.z + input.z, v.w + input.w};
  }

 private:
  static constexpr unsigned kRounds = 20;

  template <unsigned kBits>
  __device__ static void step(uint32_t& sum, uint32_t term, uint32_t& mixed) {
    sum += term;
    mixed = __funnelshift_l(mixed ^ sum, mixed ^ sum, kBits);
  }

  __device__ static void quarterRound(uint32_t& a, uint32_t& b, uint32_t& c, uint32_t& d) {
    step<16>(a, b, d);
    step<12>(c, d, b);
    step<8>(a, b, d);
    step<7>(c, d, b);
  }
};

}  // namespace hushring::device
