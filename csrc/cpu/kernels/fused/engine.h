// All that the fused engine keeps between calls, and the arguments that its kernels share.
// Those that come from Python are packed in puffer_train/engines/fused_cpu.py.
#pragma once

#include <algorithm>
#include <vector>

#include "network.h"
#include "schema.h"
#include "tiles.h"

namespace pt::PT_ISA {

struct Rollout : RolloutView {
  i64 agents, horizon;
};

struct RngKey {
  u64 seed, step;
  i64 first_agent, greedy;
};

// Up to kLanes rows turned on their side, for arithmetic that takes a row in each lane.
class Lanes {
 public:
  explicit Lanes(i64 columns) : storage_(Matrix::dense(1, columns * kLanes)) {}

  Vec* columns() const { return reinterpret_cast<Vec*>(storage_[0]); }

  // `row(lane)` points to a row. Spare lanes repeat the last.
  template <class Row>
  PT_INLINE void gather(i64 rows, i64 columns, Row row) const {
    for (i64 lane = 0; lane < kLanes; ++lane) {
      const auto* from = row(std::min(lane, rows - 1));
      for (i64 i = 0; i < columns; ++i) storage_[0][i * kLanes + lane] = from[i];
    }
  }

  template <class Row>
  PT_INLINE void scatter(i64 rows, i64 columns, Row row) const {
    for (i64 lane = 0; lane < rows; ++lane) {
      float* to = row(lane);
      for (i64 i = 0; i < columns; ++i) to[i] = storage_[0][i * kLanes + lane];
    }
  }

 private:
  Matrix storage_;
};

// Gathered masks as conditions.
struct LegalLanes {
  const Vec* flags;
  PT_INLINE Mask operator[](i64 i) const { return flags[i] != 0.f; }
};

// One thread's scratch space.
struct Workspace {
  Workspace(const Network& network, i64 rows, bool training)
      : activations(network, rows, training),
        head(network.head_size() + 1),
        legal(network.actions.logits),
        actions(network.action_size()),
        uniforms(network.heads + 2 * network.continuous) {
    std::fill_n(legal.columns(), network.actions.logits, splat(1.f));
  }

  Activations activations;
  Lanes head, legal, actions, uniforms;
  std::vector<i64> listed;  // agents
};

class Workspaces {
 public:
  // Allocates only when the threads have become more, or the rows.
  void reserve(const Network& network, i64 rows, bool training) {
    if (rows > rows_) each_.clear();
    rows_ = std::max(rows, rows_);
    while (int(each_.size()) < thread_count()) each_.emplace_back(network, rows_, training);
  }

  Workspace& operator[](int worker) { return each_[worker]; }

 private:
  i64 rows_ = 0;
  std::vector<Workspace> each_;
};

// The sums over one tile of a minibatch.
struct TileSums {
  WeightGradients weights;
  Lanes statistics, log_std;
};

// Muon's scratch space for one weight, which it holds with its longer side down.
struct Orthogonalizer {
  Matrix direction, product, gram, polynomial;
};

struct Engine {
  explicit Engine(const Description& description) : network(description) {}

  Network network;
  Workspaces acting, training;
  std::vector<TileSums> tiles;
  std::vector<Orthogonalizer> orthogonalizers;
};

}  // namespace pt::PT_ISA
