// The keyless Combinations that a caller's types and operations do not cover already.
#pragma once

#include "engine/hear/product.h"

namespace hushring::hear {

// As elementwise::visit, for all of them but HFP's, which hfp::Reducer does.
template <class Body>
HUSHRING_ELEMENTWISE void visitCombination(const Formula& formula, Body body) {
  const unsigned bytes = formula.elementBytes;
  if (formula.op == ReduceOp::kMergeExponents) {
    return bytes == 1 ? body(MergeExponents<uint8_t>{}) : body(MergeExponents<uint16_t>{});
  }
  if (formula.op == ReduceOp::kSum) {
    return bytes == 2 ? body(elementwise::Wrapping<uint16_t, ReduceOp::kSum>{})
                      : body(elementwise::Wrapping<Uint128, ReduceOp::kSum>{});
  }
  if (bytes == 2) return body(SplitProduct<uint16_t, uint8_t>{});
  if (bytes == 4) return body(SplitProduct<uint32_t, uint16_t>{});
  if (bytes == 8) return body(SplitProduct<uint64_t, uint32_t>{});
  body(SplitProduct<Uint128, uint64_t>{});
}

}  // namespace hushring::hear
