// Applies QK-norm and RoPE to Q in place and to K, and stores K and V in the paged pool. A block
// takes a token, and its warps take turns at the heads.
//
// Unlike the Triton kernel in fused.py, it lets the attention kernel behind it start early (PDL).
#include "ptx.cuh"
#include "heads.cuh"

constexpr int WARPS = THREADS / 32, VECTORS = HEADS + 2 * KV_HEADS;
constexpr int ROUNDS = (VECTORS + WARPS - 1) / WARPS;

DEVICE void store_2(Stored* to, u32 pair) {
  if (FP8) *(unsigned short*)to = to_fp8(pair);
  else *(u32*)to = pair;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    KERNEL(u32* qkv, const u32* q_norm, const u32* k_norm, const float* rope, const int* places,
           Stored* kv) {
  const int warp = warp_index(), lane = threadIdx.x % 32, word = lane % HALF;
  let_next_kernel_start();
  const int* place = places + blockIdx.x * PLACE_FIELDS;
  const float2* angles = (const float2*)(rope + u64(place[POSITION]) * DIM);
  const float2 cos = angles[word], sin = angles[HALF + word];
  const int slot = place[SLOT];
  Halves q_weight = {}, k_weight = {}, vectors[ROUNDS] = {};
  if (QK_NORM) q_weight = {q_norm[word], q_norm[HALF + word]};
  if (QK_NORM) k_weight = {k_norm[word], k_norm[HALF + word]};
  u32* token = qkv + u64(blockIdx.x) * QKV_WORDS + word;
  wait_for_previous_kernel();
#pragma unroll
  for (int round = 0; round < ROUNDS; ++round) {
    const int v = round * WARPS + warp;
    const u32* from = token + v * 2 * HALF;
    if (v < VECTORS && lane < HALF) vectors[round] = {load_fresh(from), load_fresh(from + HALF)};
  }
#pragma unroll
  for (int round = 0; round < ROUNDS; ++round) {
    const int v = round * WARPS + warp;
    const bool is_query = v < HEADS, is_value = v >= HEADS + KV_HEADS;
    Halves x = vectors[round];
    if (!is_value) x = rotate(x, is_query ? q_weight : k_weight, cos, sin);
    if (v >= VECTORS || lane >= HALF) continue;
    if (is_query) {
      token[v * 2 * HALF] = x.first, token[v * 2 * HALF + HALF] = x.second;
    } else {
      Stored* key = kv + key_offset(slot / BLOCK_SIZE, v % KV_HEADS, slot) + 2 * word;
      Stored* to = key + is_value * VALUE_OFFSET;
      store_2(to, x.first), store_2(to + DIM / 2, x.second);
    }
  }
}
