// A schedule made ready to run: in bytes, cut into pieces, and with what each piece must wait for.
#pragma once

#include "coll/plan/call.h"

namespace hushring {

// A plan holds no address and no connection, so it serves every call of its shape.
struct Plan {
  // Both ends of a transfer cut it alike. Large enough to hide a message's fixed cost, and small enough for the cache.
  static constexpr uint64_t kPieceBytes = 256 << 10;
  static constexpr uint32_t kNone = UINT32_MAX;

  // A dependency: bytes [begin, end) of this step are those from `begin + shift` onwards of the earlier `step`, which
  // must have finished with them first.
  struct Need {
    uint32_t step;
    int64_t shift;
    uint64_t begin, end;
  };

  struct Action {
    enum class Kind : uint8_t { kSend, kReceive, kCompute };

    Kind kind{};
    Arithmetic::Kind arithmetic{};
    DataType type{};  // these two for the arithmetic
    ReduceOp op{};
    uint32_t round = 0, peer = 0;
    uint64_t bytes = 0, pieces = 0;
    Place to, left, right;            // offsets in bytes
    uint32_t previousOnPipe = kNone;  // with the same peer and direction
    std::vector<Need> needs;
  };

  Plan(const Call& call, const Method& method, bool inPlace, const Layout& layout, uint32_t rank);

  std::vector<Action> actions;
  std::vector<uint32_t> lastOnPipes;  // the last action for each peer and direction
  uint64_t scratchBytes = 0;
  uint32_t networkRounds = 0;
};

// Where a rank's own block begins, in elements.
uint64_t blockOffset(const Problem& problem, uint32_t rank);

}  // namespace hushring
