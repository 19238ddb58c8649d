// A warp of invariant_attention.cu. It has its queries in registers, and walks along a ring of keys
// and values.
#pragma once
#include "chunks.cuh"

constexpr int STEPS = DIM / 16;
using Staged = bf16[16][DIM + 8];  // a warp's queries, and then its results; padded for the banks
static_assert(PAIRED && !WIDE);

// Calls `take` with the row and the first feature of each 16 bytes that this lane moves.
template <class Take>
DEVICE void for_each_staged(int lane, Take take) {
#pragma unroll
  for (int i = 0; i < DIM / 16; ++i) take((32 * i + lane) * 8 / DIM, (32 * i + lane) * 8 % DIM);
}

DEVICE void fetch_queries(Staged& staged, const Rows& rows, const bf16* qkv, int lane) {
  wait_for_previous_kernel();
  for_each_staged(lane, [&](int row, int feature) {
    copy_16(&staged[row][feature], rows.input(qkv, row) + feature, true);
  });
}

struct Attender : Softmax {
  using Softmax::Softmax;
  uint4 queries[STEPS];

  // Call it after fetch_queries.
  DEVICE void take_queries(const Staged& staged, int lane) {
    close_copy_group(), wait_for_copy_groups<0>();
    __syncwarp();
#pragma unroll
    for (int k = 0; k < STEPS; ++k) {
      queries[k] = load_matrices(&staged[lane % 16][16 * k + lane / 16 * 8]);
      pin(queries[k]);
    }
  }

  DEVICE void start_scoring(const Stage& stage) {
    add_product<OVERWRITE>(scores, queries[0], stage[0][0][0], 0);
#pragma unroll
    for (int k = 1; k < STEPS; ++k) add_product(scores, queries[k], stage[0][k / 4][0], k % 4);
    close_products();
  }

  DEVICE void start_weighing(const Stage& stage) {
#pragma unroll
    for (int k = 0; k < KEYS / 16; ++k)
#pragma unroll
      for (int slab = 0; slab < SLABS; ++slab)
        add_product<UNTRANSPOSED>(weighted[slab], weights[k], stage[1][slab][0], k);
    close_products();
  }

  // Attends to the item's keys from `start` up to `end`.
  template <class Shared, int STAGES>
  DEVICE void walk(Shared& shared, Cursor<STAGES>& at, Item item, int start, int end) {
    const auto await_stage = [&] {
      barrier_wait(&shared.filled[at.stage], at.parity);
      show_to_tensor_cores();
      open_products();
    };
    const auto give_back = [&](int stage) {
      if (threadIdx.x % 32 == 0) barrier_arrive(&shared.emptied[stage], 0);
    };
    await_stage();
    start_scoring(shared.ring[at.stage]);
    wait_for_products<0>();
    soften(start, is_cut(item, start));
    take_weights();
#pragma unroll 1
    for (int first = start + KEYS; first < end; first += KEYS) {
      const int previous = at.stage;
      at.advance();
      await_stage();
      start_scoring(shared.ring[at.stage]);
      start_weighing(shared.ring[previous]);
      wait_for_products<1>();
      soften(first, is_cut(item, first));
      // This wait is long over. It keeps the compiler from moving the next one above the softmax.
      barrier_wait(&shared.filled[at.stage], at.parity);
      wait_for_products<0>();
      give_back(previous);
      take_weights();
    }
    open_products();
    start_weighing(shared.ring[at.stage]);
    wait_for_products<0>();
    give_back(at.stage);
    at.advance();
    finish();
  }

  DEVICE void store_means(Staged& staged, const Rows& rows, void* out, int lane) const {
#pragma unroll
    for (int k = 0; k < STEPS; ++k)
      store_matrices((uint4*)&staged[lane % 16][16 * k + lane / 16 * 8], packed(k));
    __syncwarp();
    for_each_staged(lane, [&](int row, int feature) {
      bf16* to = rows.output(out, row) + feature;
      if (rows.present(row)) *(uint4*)to = (uint4&)staged[row][feature];
    });
  }
};
