// The third party. It hands out Beaver triples, sees only their shapes, and needs no GPU.
#pragma once

#include <sys/random.h>

#include <hushring/mpc.hpp>
#include <vector>

#include "ring.h"

constexpr int kDealer = 2;

inline std::vector<Share> randomShares(size_t count) {
  std::vector<Share> shares(count);
  for (size_t done = 0, bytes = count * sizeof(Share); done < bytes;) {
    const ssize_t got = getrandom(reinterpret_cast<char*>(shares.data()) + done, bytes - done, 0);
    if (got < 0) throw std::runtime_error("getrandom failed");
    done += got;
  }
  return shares;
}

// For each Product that party 0 names, sends both parties shares of random a and b, and of ab. An empty one is the
// last.
inline void deal(hushring::mpc::Lane lane) {
  while (true) {
    Product product{};
    auto order = hushring::mpc::buffer(lane, &product, 1);
    order.receive(0);
    order.join();
    for (const int side : {product.rows, product.inner, product.columns}) {
      if (side < 0 || side > 4096) throw std::runtime_error("party 0 ordered a triple of an impossible size");
    }
    if (product.size() == 0) return;

    const int factors = product.leftSize() + product.rightSize();
    std::vector<Share> triple = randomShares(factors);
    for (int i = 0; i < product.size(); ++i)
      triple.push_back(product.entry(&triple[0], &triple[product.leftSize()], i));
    const std::vector<Share> mask = randomShares(triple.size());
    for (size_t i = 0; i < triple.size(); ++i) triple[i] -= mask[i];

    auto first = hushring::mpc::buffer(lane, mask.data(), mask.size());
    auto second = hushring::mpc::buffer(lane, triple.data(), triple.size());
    first.transmit(0);
    second.transmit(1);
    first.join();
    second.join();
  }
}
