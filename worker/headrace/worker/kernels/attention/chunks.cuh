// What the wgmma attention kernels share: the items, the warpgroup that fetches keys and values, and
// the online softmax.
#pragma once
#include "warpgroup.cuh"
#include "heads.cuh"
#include "ring.cuh"

constexpr int WARPS = 4 * WARPGROUPS, KEYS = COLUMNS;
// A stage has so many features of a tile's keys and values, or if WIDE of only one of the two.
constexpr bool WIDE = DIM > 128;
constexpr int WIDTH = WIDE ? 256 : DIM, SLICES = DIM / WIDTH;
// A slab is 64 features, the width of a box. If DIM is 96, half of the second one goes unused.
constexpr int SLABS = (WIDTH + 63) / 64;
using Stage = bf16[WIDE ? 1 : 2][SLABS][KEYS][64];  // swizzled as boxes are
constexpr u32 INFINITY_BITS = 0x7f800000;
static_assert(WARPGROUPS == 2 && KEYS == 64 && DIM % 32 == 0 && DIM % WIDTH == 0);

struct Item {
  int blocks_at;     // in the tables behind the items
  int start, end;    // of the keys: at least one, from a multiple of 8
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
    barrier_init(&filled[stage], 128), barrier_init(&emptied[stage], WARPS);
  __syncthreads();
}

// A warp fetches 16 tokens of each tile, in pieces of 16 bytes. Those past the end become zeros.
// If WIDE, a tile is a stage for each slice of the keys, and then one for each of the values.
template <int STAGES, class Work>
DEVICE void fill_ring(Stage (&ring)[STAGES], u64* filled, u64* emptied, Work work,
                      const Stored* kv) {
  constexpr int ROUNDS = (8 * WIDTH / PIECE + 31) / 32;  // for 8 tokens' keys
  constexpr int PIECES = (WIDE ? 2 : 4) * ROUNDS;
  const int lane = threadIdx.x % 32, first_row = warp_index() % 4 * 16;
  Cursor<STAGES> at;
  for_each_item(work, [&](Item item, int kv_head, const int* tables) {
    for (int first = item.start; first < item.end; first += KEYS) {
      const auto keys_of = [&](int token) {
        return kv + key_offset(tables + item.blocks_at, kv_head, token < item.end ? token : first);
      };
      const Stored* keys[2] = {keys_of(first + first_row), keys_of(first + first_row + 8)};
      if (first == item.start) wait_for_previous_kernel();
#pragma unroll 1
      for (int part = 0; part < (WIDE ? 2 * SLICES : 1); ++part, at.advance()) {
        const int offset = part / SLICES * VALUE_OFFSET + part % SLICES * WIDTH;
        const auto for_each_piece = [&](auto take) {
#pragma unroll
          for (int i = 0; i < PIECES; ++i) {
            const int which = i / (2 * ROUNDS), eight = i / ROUNDS % 2;
            const int cell = (i % ROUNDS * 32 + lane) * PIECE, feature = cell % WIDTH;
            if (8 * WIDTH % (32 * PIECE) && cell >= 8 * WIDTH) continue;
            const int row = first_row + 8 * eight + cell / WIDTH;
            uint4* to = (uint4*)ring[at.stage][which][feature / 64][row];
            const Stored* from = keys[eight] + offset + which * VALUE_OFFSET + cell;
            from += cell / WIDTH * (DIM - WIDTH);
            take(i, from, first + row < item.end, to, feature % 64 / 8 ^ cell / WIDTH);
          }
        };
        if constexpr (FP8) {  // through registers, to be widened
          uint4 bytes[PIECES] = {};
          for_each_piece([&](int i, const Stored* from, bool valid, uint4*, int) {
            if (valid) bytes[i] = load_fresh((const uint4*)from);
          });
          barrier_wait(&emptied[at.stage], at.parity ^ 1);
          for_each_piece([&](int i, const Stored*, bool, uint4* row, int place) {
            row[place] = fp8_eight(bytes[i].x, bytes[i].y);
            row[place ^ 1] = fp8_eight(bytes[i].z, bytes[i].w);
          });
          barrier_arrive(&filled[at.stage], 0);
        } else {
          barrier_wait(&emptied[at.stage], at.parity ^ 1);
          for_each_piece([](int, const Stored* from, bool valid, uint4* row, int place) {
            copy_16(row + place, from, valid);
          });
          arrive_when_copied(&filled[at.stage]);
        }
      }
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
  float scores[32], weighted[SLABS][32] = {};
  float best[2] = {NOTHING, NOTHING}, mass[2] = {}, keep[2];
  int last_seen[2];  // token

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
#pragma unroll
      for (int i = 0; i < KEYS / 2; ++i) {
        const int age = last_seen[i / 2 % 2] - first - threadIdx.x % 4 * 2 - (i / 4 * 8 + i % 2);
        if (age < 0 || (WINDOW && age >= WINDOW)) scores[i] = -__uint_as_float(INFINITY_BITS);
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
    pin(scores);
  }

  // Call it once the tensor cores are done with the previous weights.
  DEVICE void take_weights() {
    pin_sums();
#pragma unroll
    for (int i = 0; i < 32 * SLABS; ++i) weighted[i / 32][i % 32] *= keep[i / 2 % 2];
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
