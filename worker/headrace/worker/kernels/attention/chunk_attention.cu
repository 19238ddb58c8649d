// FlashAttention over a paged history, once Q is rotated and K and V are stored. The queries are
// adjacent tokens of a prompt (chunked prefill). With PREFIX they are decoding runs that share the
// history (cascade attention): each gets a partial, which decode_attention.cu merges with its own.
// With SPLIT_KV an item may be a piece of a history, whose partials merge_pieces.cu merges.
//
// Layout. The host cuts the work into items (work.py). A block goes from item to item, for one KV
// head at a time. Each of its WARPGROUPS has 64 rows: the GQA GROUP's query heads of each token.
// With heads of 512 both have the same rows and compute the same scores, and each weighs half of
// the values' features. One more warpgroup only keeps a ring full (warp specialization). A stage is
// up to 256 features of a tile's keys, or of its values.
//
// Why it is fast. The tensor cores (wgmma) weigh one tile's values while the next tile's softmax
// runs, and the warpgroups take turns at them (ping-pong). The ring runs on into the next item.
// Long prompts run at the card's power limit, so saving energy saves time: TMA fetches the pages,
// the queries stay in registers as far as those last, and one product takes a stage of values.
#include "chunks.cuh"

// The registers of a thread that fetches, and of one that attends.
constexpr int FETCHING = FP8 ? 72 : SLICES > 1 ? 56 : 40, ATTENDING = (504 - FETCHING) / 2;
// Of the queries' steps of 16 features, so many are held in registers. wgmma reads the others from
// shared memory, again for each tile. The sums, the scores and the weights go first.
constexpr int STEPS = WIDTH / 16;
constexpr int FREE = ATTENDING - 32 * SLABS - 3 * KEYS / 4 - (FP8 && !WIDE ? 40 : 32);
constexpr int HELD = SLICES > 1 ? 0 : FREE / 4 < STEPS ? FREE / 4 : STEPS;
constexpr int OWN = SLABS / SLICES;  // of a stage's slabs, those that one warpgroup weighs
constexpr int TEAM_BARRIERS = 1, TURN_BARRIERS = TEAM_BARRIERS + WARPGROUPS;

using Slab = bf16[64][64];
constexpr int STAGES = (SHARED_BYTES - WARPGROUPS * SLABS * sizeof(Slab)) / (sizeof(Stage) + 16);
struct Shared {
  Stage ring[STAGES];
  // [64 rows or a slice, slab]. A warp later puts its results where it put its queries.
  Slab queries[WARPGROUPS * SLABS];
  u64 filled[STAGES], emptied[STAGES];
};
static_assert(!PAIRED && OWN == WIDE_BOXES && SLICES <= WARPGROUPS && HELD >= 0);

DEVICE void await_turn(int warpgroup) { sync_warps(TURN_BARRIERS + warpgroup, WARPS); }
DEVICE void end_turn(int warpgroup) { pass_warps(TURN_BARRIERS + 1 - warpgroup, WARPS); }

// A warp on its way through an item's keys.
struct Walker : Softmax {
  Shared& shared;
  Cursor<STAGES>& at;
  const Slab* queries;  // of the warpgroup's rows
  int own;              // the first slab that it weighs
  uint4 held[STEPS];

  DEVICE Cursor<STAGES> await_stage() {
    const Cursor<STAGES> taken = at;
    barrier_wait(&shared.filled[at.stage], at.parity);
    at.advance();
    return taken;
  }
  DEVICE void give_back(Cursor<STAGES> taken) {
    if (threadIdx.x % 32 == 0) barrier_arrive(&shared.emptied[taken.stage], 0);
  }

  DEVICE void start_scoring(Cursor<STAGES> keys, int slice = 0) {
#pragma unroll
    for (int k = 0; k < STEPS; ++k) {
      const bf16* box = shared.ring[keys.stage][0][k / 4][0];
      const auto add = [&](auto left) {
        if (slice + k == 0) add_product<OVERWRITE>(scores, left, box, 0);
        else add_product(scores, left, box, k % 4);
      };
      if (k < HELD) add(held[k]);
      else add(queries[slice * SLABS + k / 4][0]);
    }
    close_products();
  }

  DEVICE void start_weighing(Cursor<STAGES> values, int slice = 0) {
#pragma unroll
    for (int k = 0; k < KEYS / 16; ++k)
      add_wide_product(weighted + slice * OWN, weights[k], shared.ring[values.stage][0] + own, k);
    close_products();
  }

  // Each slice's stage is given back as soon as its products have ended.
  template <class Start>
  DEVICE void multiply_slices(Start start) {
    Cursor<STAGES> previous;
#pragma unroll
    for (int slice = 0; slice < SLICES; ++slice) {
      const auto taken = await_stage();
      if (!BY_TMA) show_to_tensor_cores();
      open_products();
      start(taken, slice);
      if (slice) wait_for_products<1>(), give_back(previous);
      previous = taken;
    }
    wait_for_products<0>();
    give_back(previous);
  }
  DEVICE void score(Item item, int first) {
    multiply_slices([&](Cursor<STAGES> keys, int slice) { start_scoring(keys, slice); });
    soften(first, is_cut(item, first));
    take_weights();
  }
  DEVICE void weigh() {
    multiply_slices([&](Cursor<STAGES> values, int slice) { start_weighing(values, slice); });
    pin_sums();
  }

  // Weighs the values of the tile before the one at `first`, and meanwhile scores that one.
  DEVICE void weigh_and_score(Item item, int first, int warpgroup) {
    const auto keys = await_stage(), values = await_stage();
    if (!BY_TMA) show_to_tensor_cores();
    await_turn(warpgroup);
    open_products();
    start_scoring(keys);
    start_weighing(values);
    end_turn(warpgroup);
    wait_for_products<1>();
    give_back(keys);
    soften(first, is_cut(item, first));
    // This wait is long over. It keeps the compiler from moving the next one above the softmax.
    barrier_wait(&shared.filled[values.stage], values.parity);
    wait_for_products<0>();
    give_back(values);
    take_weights();
  }

  DEVICE void walk(Item item, int warpgroup) {
    if (SLICES == 1) {
      score(item, item.start);
#pragma unroll 1
      for (int first = item.start + KEYS; first < item.end; first += KEYS)
        weigh_and_score(item, first, warpgroup);
      weigh();
    } else {  // the ring has no room for two tiles of such heads
#pragma unroll 1
      for (int first = item.start; first < item.end; first += KEYS) score(item, first), weigh();
    }
    finish();
  }
};

DEVICE void take_item(Shared& shared, Cursor<STAGES>& at, const Rows& rows, const bf16* qkv,
                      const bf16* sinks, void* out, float2* means, float* log_masses) {
  const int warpgroup = warp_index() / 4;
  u32 lane = lane_index();
  const int team = warpgroup / SLICES, own = warpgroup % SLICES * OWN;  // a team shares its rows
  Slab* queries = shared.queries + team * SLABS;
  const auto slab_of = [&](int i) { return SLICES == 1 ? i : i / OWN * SLABS + own + i % OWN; };
  // Piece p of a row is its pth 8 features among this warpgroup's.
  const auto staged = [&](u32 row, u32 piece) {
    return (uint4*)queries[slab_of(piece / 8)][rows.first % 64 + row] + (piece % 8 ^ row % 8);
  };
  // Calls `take` with the row, the first feature and the place of each piece that this lane moves.
  const auto for_each_piece = [&](auto take) {
#pragma unroll(WIDE ? 4 : STEPS)
    for (u32 i = 0; i < STEPS; ++i) {
      const u32 row = (32 * i + lane) / (2 * STEPS), piece = (32 * i + lane) % (2 * STEPS);
      take(row, slab_of(piece / 8) * 64 + piece % 8 * 8, staged(row, piece));
    }
  };
  const auto matrices = [&](int k) { return staged(lane % 16, 2 * k + lane / 16); };
  const auto sync_team = [&] {
    if (HELD < STEPS) sync_warps(TEAM_BARRIERS + team, 4 * SLICES);
    else __syncwarp();
  };

  wait_for_previous_kernel();
  for_each_piece([&](int row, int feature, uint4* place) {
    copy_16(place, rows.input(qkv, row) + feature, true);
  });
  Walker walker = {{rows, sinks}, shared, at, queries, own};
  close_copy_group(), wait_for_copy_groups<0>();
  if (HELD < STEPS) show_to_tensor_cores();
  sync_team();
#pragma unroll
  for (int k = 0; k < HELD; ++k) pin(walker.held[k] = load_matrices((bf16*)matrices(k)));
  walker.walk(rows.item, warpgroup);
  sync_team();  // from here on, nothing reads the queries
  lane = lane_index();  // or the addresses above would stay in registers, and spill

  if (rows.item.leaves_partials()) {
    walker.store_partials(rows, means, log_masses, slab_of);
  } else {
#pragma unroll
    for (int k = 0; k < STEPS; ++k) store_matrices(matrices(k), walker.packed(k));
    __syncwarp();
    for_each_piece([&](int row, int feature, const uint4* place) {
      if (rows.present(row)) *(uint4*)(rows.output(out, row) + feature) = *place;
    });
    __syncwarp();
  }
}

#if BY_TMA
using Pool = TensorMap;
#else
using Pool = u64;
#endif

// work: the number of items, the items, and their tables. out: BF16, or with PREFIX float.
extern "C" __global__ void __launch_bounds__(32 * WARPS + 128, 1)
    KERNEL(const int* work, const bf16* qkv, const Stored* kv, void* out, float* log_masses,
           const bf16* sinks, const __grid_constant__ Pool pool) {
  Shared& shared = *(Shared*)shared_memory();
  // Without PREFIX a GEMM is next, whose blocks would crowd onto the SMs that are free first.
  if (PREFIX) let_next_kernel_start();
  init_ring(shared.filled, shared.emptied);
  if (warp_index() >= WARPS) {
    give_up_registers<FETCHING>();
    const TensorMap* map = (const TensorMap*)&pool;
    if (BY_TMA) prefetch_map(*map);
    fill_ring(shared.ring, shared.filled, shared.emptied, work, kv, map);
  } else {
    take_registers<ATTENDING>();
    Cursor<STAGES> at;
    if (warp_index() >= 4) end_turn(1);
    for_each_item(work, [&](Item item, int kv_head, const int* tables) {
      const Rows rows = {item, tables, kv_head, 16 * (warp_index() % (WARPS / SLICES))};
      take_item(shared, at, rows, qkv, sinks, out, means_of(out, log_masses), log_masses);
    });
    if (warp_index() < 4) await_turn(0);  // so that no barrier is left half full
  }
}
