// Applies the heads' norms and RoPE, to Q in place, and stores K and V in the paged pool. A block
// takes a token, and its warps take turns at the heads. A token's line begins with so many QUERIES:
// all, or none.
//
// Unlike general_rotate.py, it lets the attention kernel behind it start early (PDL).
#include "ptx.cuh"
#include "heads.cuh"

constexpr int WARPS = THREADS / 32, VECTORS = QUERIES + 2 * KV_HEADS;
constexpr int ROUNDS = (VECTORS + WARPS - 1) / WARPS;

DEVICE void store_2(Stored* to, u32 pair) {
  if (FP8) *(unsigned short*)to = to_fp8(pair);
  else *(u32*)to = pair;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    KERNEL(u32* qkv, const u32* q_norm, const u32* k_norm, const float* rope, const int* places,
           Stored* kv, int line_words) {
  const int warp = warp_index(), lane = threadIdx.x % 32;
  let_next_kernel_start();
  const int* place = places + blockIdx.x * PLACE_FIELDS;
  Angles angles;
  angles.load(rope, place[POSITION]);
  const int slot = place[SLOT];
  Vector q_weight, k_weight, vectors[ROUNDS];
  if (QK_NORM) q_weight.load(q_norm), k_weight.load(k_norm);
  u32* token = qkv + u64(blockIdx.x) * line_words;
  wait_for_previous_kernel();
#pragma unroll
  for (int round = 0; round < ROUNDS; ++round) {
    const int v = round * WARPS + warp;
    if (v < VECTORS && lane < HALF) vectors[round].load_fresh(token + v * 2 * HALF);
  }
#pragma unroll
  for (int round = 0; round < ROUNDS; ++round) {
    const int v = round * WARPS + warp;
    const bool is_query = v < QUERIES, is_value = v >= QUERIES + KV_HEADS;
    Vector x = vectors[round], weight = k_weight;
    if (is_query) weight = q_weight;
    if (!is_value) x.rotate(weight, angles);
    else if (V_NORM) x.norm();
    if (v >= VECTORS || lane >= HALF) continue;
    if (is_query) {
      x.store(token + v * 2 * HALF);
    } else {
      Stored* to = kv + key_offset(slot / BLOCK_SIZE, v % KV_HEADS, slot) + is_value * VALUE_OFFSET;
      x.for_each_word([&](u32 word, int at) { store_2(to + 2 * at, word); });
    }
  }
}
