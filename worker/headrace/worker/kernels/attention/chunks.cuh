// What the wgmma attention kernels share: the items, the warpgroup that fetches keys and values, and
// the online softmax.
#pragma once
#include "warpgroup.cuh"
#include "heads.cuh"
#include "ring.cuh"

constexpr int WARPS = 4 * WARPGROUPS, KEYS = COLUMNS;
// A stage has so many features of a tile's keys and values, or unless PAIRED of one of the two.
constexpr bool WIDE = DIM > 128;
constexpr int WIDTH = WIDE ? 256 : DIM, SLICES = DIM / WIDTH;
// A slab is 64 features, the width of a box. If DIM is 96, half of the second one goes unused.
constexpr int SLABS = (WIDTH + 63) / 64;
using Stage = bf16[1 + PAIRED][SLABS][KEYS][64];  // swizzled as boxes are
constexpr u32 INFINITY_BITS = 0x7f800000;
static_assert(WARPGROUPS == 2 && KEYS % 64 == 0 && DIM % 32 == 0 && DIM % WIDTH == 0);
static_assert(!BY_TMA || (!FP8 && !PAIRED && BLOCK_SIZE % BOX_TOKENS == 0));

struct Item {
  int blocks_at;     // in the tables behind the items
  int start, end;    // of the keys: at least one, from a multiple of 16
  int first, count;  // of the tokens; with PREFIX the tables list them, then their first partials
  int part;          // with PREFIX: of the partials that each reader gets
#if SPLIT_KV
  // The keys may be a piece of the history, of which each query sees at least one. Then `part` is
  // the first query's partial, and otherwise -1.
  int length;
  DEVICE int history() const { return length; }
#else
  DEVICE int history() const { return end; }
#endif
  DEVICE bool leaves_partials() const { return PREFIX || (SPLIT_KV && part >= 0); }
};
static_assert(sizeof(Item) == ITEM_FIELDS * sizeof(int), "work.py lays out another record");

// The longest items come first, so going to and fro over the blocks evens them out.
template <class Work>
DEVICE void for_each_item(const int* work, Work take) {
  const int count = work[0], blocks = gridDim.x;
  for (int round = 0;; ++round) {
    const int index = round * blocks + (round % 2 ? blocks - 1 - blockIdx.x : blockIdx.x);
    if (index >= count * KV_HEADS) return;
    const Item* items = (const Item*)(work + 1);
    take(Item(items[index / KV_HEADS]), index % KV_HEADS, (const int*)(items + count));
  }
}

template <int STAGES>
DEVICE void init_ring(u64 (&filled)[STAGES], u64 (&emptied)[STAGES]) {
  if (const int stage = threadIdx.x; stage < STAGES)
    barrier_init(&filled[stage], BY_TMA ? 4 : 128), barrier_init(&emptied[stage], WARPS);
  __syncthreads();
}

// Unless PAIRED, a tile's parts are the slices of its keys, and then those of its values.
constexpr int PARTS = PAIRED ? 1 : 2 * SLICES;

// Which part an item's nth stage holds. With two parts, a tile's keys go ahead of the values of the
// tile before, since they are used first.
DEVICE u32 part_in_stage(u32 n, u32 stages) {
  return PARTS != 2 || n == 0 || n == stages - 1 ? n : n % 2 ? n + 1 : n - 1;
}

// What one warp fetches into a stage: a quarter of a tile's tokens.
struct Quarter {
  static constexpr int TOKENS = KEYS / 4;
  const int* blocks;
  int kv_head, start, end;  // as the item's
  int first, first_row;     // its first token, and that one's place in the tile
  int feature;
  bool has_values, is_first;  // of the item's stages

  // The `index`th token's key or value, as a row of the pool. Past the end, any that exists.
  DEVICE int pool_row(int index) const {
    const u32 token = first + index < end ? first + index : start;
    const int matrix = (2 * blocks[token / BLOCK_SIZE] + has_values) * KV_HEADS + kv_head;
    return matrix * BLOCK_SIZE + token % BLOCK_SIZE;
  }
};

// Fetches in pieces of 16 bytes, once `await_room` returns. Tokens past the end become zeros.
template <class Await>
DEVICE void fetch_pieces(Stage& stage, const Quarter& quarter, const Stored* kv, Await await_room) {
  constexpr int EIGHTS = Quarter::TOKENS / 8;
  constexpr int ROUNDS = (8 * WIDTH / PIECE + 31) / 32;  // for 8 tokens
  constexpr int PIECES = (1 + PAIRED) * EIGHTS * ROUNDS;
  const int lane = lane_index();
  const Stored* eights[EIGHTS];
#pragma unroll
  for (int i = 0; i < EIGHTS; ++i)
    eights[i] = kv + u64(quarter.pool_row(8 * i)) * DIM + quarter.feature + lane * PIECE;
  if (quarter.is_first) wait_for_previous_kernel();
  const auto for_each_piece = [&](auto take) {
#pragma unroll
    for (int i = 0; i < PIECES; ++i) {
      const int which = i / (EIGHTS * ROUNDS), eight = i / ROUNDS % EIGHTS;
      const u32 round = i % ROUNDS * 32 * PIECE, cell = round + lane * PIECE;
      const int row = cell / WIDTH, feature = cell % WIDTH;  // in the eight
      if (8 * WIDTH % (32 * PIECE) && row >= 8) continue;
      uint4* to = (uint4*)stage[which][feature / 64][quarter.first_row + row] + 64 * eight;
      const Stored* from = eights[eight] + which * VALUE_OFFSET + round + row * (DIM - WIDTH);
      take(i, from, row < quarter.end - quarter.first - 8 * eight, to, feature % 64 / 8 ^ row);
    }
  };
  if constexpr (FP8) {  // through registers, to be widened
    uint4 bytes[PIECES] = {};
    for_each_piece([&](int i, const Stored* from, bool valid, uint4*, int) {
      if (valid) bytes[i] = load_fresh((const uint4*)from);
    });
    await_room();
    for_each_piece([&](int i, const Stored*, bool, uint4* row, int place) {
      row[place] = fp8_eight(bytes[i].x, bytes[i].y);
      row[place ^ 1] = fp8_eight(bytes[i].z, bytes[i].w);
    });
  } else {
    await_room();
    for_each_piece([](int, const Stored* from, bool valid, uint4* row, int place) {
      copy_16(row + place, from, valid);
    });
  }
}

// Fetches boxes of BOX_TOKENS by TMA, which needs next to no instructions, and no fence.
template <class Await>
DEVICE void fetch_boxes(Stage& stage, const Quarter& quarter, const TensorMap& pool, u64* filled,
                        Await await_room) {
  constexpr int BOXES = Quarter::TOKENS / BOX_TOKENS;
  int rows[BOXES];
#pragma unroll
  for (int i = 0; i < BOXES; ++i) rows[i] = quarter.pool_row(BOX_TOKENS * i);
  if (quarter.is_first) wait_for_previous_kernel();
  await_room();
  if (!elected()) return;
  barrier_arrive(filled, sizeof(Stage) / 4);
#pragma unroll
  for (int i = 0; i < BOXES * SLABS; ++i) {
    bf16* to = stage[0][i % SLABS][quarter.first_row + i / SLABS * BOX_TOKENS];
    copy_box(to, pool, rows[i / SLABS], quarter.feature + i % SLABS * 64, filled);
  }
}

// Without TMA, whoever reads a stage must first show it to the tensor cores.
template <int STAGES, class Work>
DEVICE void fill_ring(Stage (&ring)[STAGES], u64* filled, u64* emptied, Work work,
                      const Stored* kv, const TensorMap* pool = nullptr) {
  const int first_row = warp_index() % 4 * Quarter::TOKENS;
  Cursor<STAGES> at;
  const auto await_room = [&] { barrier_wait(&emptied[at.stage], at.parity ^ 1); };
  for_each_item(work, [&](Item item, int kv_head, const int* tables) {
    const u32 stages = (item.end - item.start + KEYS - 1) / KEYS * PARTS;
    const int* blocks = tables + item.blocks_at;
#pragma unroll 1
    for (u32 n = 0; n < stages; ++n, at.advance()) {
      const u32 part = part_in_stage(n, stages);
      const int first = item.start + part / PARTS * KEYS + first_row;
      const int feature = part % SLICES * WIDTH;
      const bool has_values = part % PARTS >= SLICES;
      const Quarter quarter = {blocks,    kv_head, item.start, item.end, first,
                               first_row, feature, has_values, n == 0};
      if (!BY_TMA) {
        fetch_pieces(ring[at.stage], quarter, kv, await_room);
        if (FP8) barrier_arrive(&filled[at.stage], 0);
        else arrive_when_copied(&filled[at.stage]);
      } else if (!has_values || first + Quarter::TOKENS <= item.end) {
        fetch_boxes(ring[at.stage], quarter, *pool, &filled[at.stage], await_room);
      } else {
        // Past the end a box may hold NaN. Such keys are masked, but values would spoil the sums.
        fetch_pieces(ring[at.stage], quarter, kv, await_room);
        close_copy_group(), wait_for_copy_groups<0>();
        show_to_tensor_cores();
        __syncwarp();
        if (elected()) barrier_arrive(&filled[at.stage], 0);
      }
      __syncwarp();
    }
  });
  close_copy_group(), wait_for_copy_groups<0>();
  wait_for_previous_kernel();  // even with no item, so that this kernel never ends before that one
}

// A warp's 16 rows of an item: the GROUP's query heads of each token. Rows beyond the item's repeat
// its last query, and are not written.
struct Rows {
  Item item;
  const int* tables;
  int kv_head, first;

  DEVICE bool present(int row) const { return (first + row) / GROUP < item.count; }
  DEVICE int query(int row) const { return min((first + row) / GROUP, item.count - 1); }
  DEVICE int head(int row) const { return kv_head * GROUP + (first + row) % GROUP; }
  DEVICE const bf16* input(const bf16* qkv, int row) const {
    const u64 token = PREFIX ? tables[item.first + query(row)] : item.first + query(row);
    return qkv + token * 2 * QKV_WORDS + head(row) * DIM;
  }
  DEVICE bf16* output(void* out, int row) const {
    return (bf16*)out + (u64(item.first + query(row)) * HEADS + head(row)) * DIM;
  }
};

// Where the partials' means go. With SPLIT_KV, where `out` is taken, they follow the log masses.
DEVICE float2* means_of(void* out, float* log_masses) {
#if SPLIT_KV
  return (float2*)(log_masses + PARTIALS * HEADS);
#else
  return (float2*)out;
#endif
}

// Whether some row may not see some key of the tile at `first`.
DEVICE bool is_cut(Item item, int first) {
  const int seen_by_all = PREFIX ? item.end : item.history() - item.count + 1;
  return first + KEYS > seen_by_all || (WINDOW && first < item.history() - WINDOW);
}

// A warp's online softmax. Lane 4g + t has rows g and g + 8; scores are laid out as `mma`'s sums.
struct Softmax {
  uint4 weights[KEYS / 16];
  float scores[KEYS / 2], weighted[SLABS][32] = {};
  float best[2] = {NOTHING, NOTHING}, mass[2] = {}, keep[2];
  int last_seen[2];  // token
  bool has_grown;    // the best score of any of the warp's rows, in the last tile

  // A prefix has no sink, since each reader's own part brings that. Of pieces, the last has it.
  DEVICE Softmax(const Rows& rows, const bf16* sinks) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int lane = threadIdx.x % 32, row = lane / 4 + 8 * h;
      last_seen[h] = rows.item.history() - (PREFIX ? 1 : rows.item.count - rows.query(row));
      if (SINKS && !PREFIX && rows.item.end == rows.item.history())
        best[h] = low(sinks[rows.head(row)]) * float(LOG2_E / SCALE), mass[h] = lane % 4 == 0;
    }
  }

  // Forgets every key, and the sink.
  DEVICE void restart() {
    best[0] = best[1] = NOTHING, mass[0] = mass[1] = 0;
#pragma unroll
    for (int i = 0; i < 32 * SLABS; ++i) weighted[i / 32][i % 32] = 0;
  }

  DEVICE void pin_sums() {
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab) pin(weighted[slab]);
  }

  // Turns the scores of the tile at `first` into weights. Only `cut` tiles have hidden keys.
  DEVICE void soften(int first, bool cut) {
    pin(scores);
#pragma unroll
    for (int i = 0; i < KEYS / 2; ++i) scores[i] = capped(scores[i]);
    if (cut) {
      const int own = first + threadIdx.x % 4 * 2;  // this lane's first key
      const int last[2] = {last_seen[0] - own, last_seen[1] - own};
#pragma unroll
      for (int i = 0; i < KEYS / 2; ++i) {
        const int key = i / 4 * 8 + i % 2, seen = last[i / 2 % 2];
        if (key > seen || (WINDOW && key + WINDOW <= seen))
          scores[i] = -__uint_as_float(INFINITY_BITS);
      }
    }
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      float top = best[h], sum = 0;
#pragma unroll
      for (int i = 2 * h; i < KEYS / 2; i += 4) top = fmaxf(top, fmaxf(scores[i], scores[i + 1]));
      top = fmaxf(top, from_lane_xor(top, 1)), top = fmaxf(top, from_lane_xor(top, 2));
      keep[h] = power_of_two((best[h] - top) * float(SCALE));
      const auto weight = [&](float score) {
        return power_of_two(score * float(SCALE) - top * float(SCALE));
      };
#pragma unroll
      for (int i = 2 * h; i < KEYS / 2; i += 4)
        sum += (scores[i] = weight(scores[i])) + (scores[i + 1] = weight(scores[i + 1]));
      best[h] = top, mass[h] = mass[h] * keep[h] + sum;
    }
    has_grown = warp_max(keep[0] != 1 || keep[1] != 1);
    pin(scores);
  }

  // Call it once the tensor cores are done with the previous weights.
  DEVICE void take_weights() {
    pin_sums();
    if (has_grown) {  // which is rare, far into a history
#pragma unroll
      for (int i = 0; i < 32 * SLABS; ++i) weighted[i / 32][i % 32] *= keep[i / 2 % 2];
    }
#pragma unroll
    for (int k = 0; k < KEYS / 16; ++k) {
      const float* s = scores + 8 * k;
      weights[k] = {pack(s[0], s[1]), pack(s[2], s[3]), pack(s[4], s[5]), pack(s[6], s[7])};
      pin(weights[k]);
    }
    pin_sums();
  }

  // Call it once the tensor cores are done with the last weights.
  DEVICE void finish() {
    pin_sums();
#pragma unroll
    for (int h = 0; h < 2; ++h)
      mass[h] += from_lane_xor(mass[h], 1), mass[h] += from_lane_xor(mass[h], 2);
  }

  // Two features of row g + 8h.
  DEVICE float2 mean(int h, int eight) const {
    const float *pair = &weighted[eight / 8][eight % 8 * 4 + 2 * h], share = __fdividef(1, mass[h]);
    return {pair[0] * share, pair[1] * share};
  }

  // The kth 16 features of `weighted`, for store_matrices.
  DEVICE uint4 packed(int k) const {
    const auto pair = [&](int h, int eight) { return pack(mean(h, eight).x, mean(h, eight).y); };
    return {pair(0, 2 * k), pair(1, 2 * k), pair(0, 2 * k + 1), pair(1, 2 * k + 1)};
  }

  // `slab_of` says which slab of the head each of `weighted` is.
  template <class SlabOf>
  DEVICE void store_partials(const Rows& rows, float2* means, float* log_masses, SlabOf slab_of) {
    const int lane = threadIdx.x % 32;
    const int* first_partials = rows.tables + rows.item.first + rows.item.count;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int row = lane / 4 + 8 * h;
      const int partial = PREFIX ? first_partials[rows.query(row)] : rows.query(row);
      if (!rows.present(row)) continue;
      const u64 result = (partial + rows.item.part) * HEADS + rows.head(row);
      float2* to = means + result * DIM / 2 + lane % 4;
#pragma unroll
      for (int eight = 0; eight < WIDTH / 8; ++eight)
        to[32 * slab_of(eight / 8) + eight % 8 * 4] = mean(h, eight);
      if (lane % 4 == 0 && slab_of(0) == 0)
        log_masses[result] = best[h] * float(SCALE) + log2f(mass[h]);
    }
  }
};
