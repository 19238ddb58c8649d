// What the attention kernels share: a head's vectors, and their place in the pool. Its defines come
// from heads.py; GROUP is the query heads of one KV head (GQA). Include it after ptx.cuh.
#pragma once
#include "widen.cuh"

#if FP8
using Stored = unsigned char;
#else
using Stored = bf16;
#endif
constexpr int HEADS = KV_HEADS * GROUP, QKV_WORDS = (GROUP + 2) * KV_HEADS * DIM / 2;
constexpr int PIECE = 16 / sizeof(Stored);  // features in 16 bytes
constexpr float NOTHING = -1e30f;

// Where a token's key is in the pool. Its value is VALUE_OFFSET further on. Eight tokens are
// adjacent at every block size.
constexpr int VALUE_OFFSET = KV_HEADS * BLOCK_SIZE * DIM;
DEVICE u64 key_offset(int block, int kv_head, int token) {
  return u64(block) * 2 * VALUE_OFFSET + (kv_head * BLOCK_SIZE + token % BLOCK_SIZE) * DIM;
}
DEVICE u64 key_offset(const int* blocks, int kv_head, int token) {
  return key_offset(blocks[token / BLOCK_SIZE], kv_head, token);
}

// A warp's view of one head's vector: lane i holds features 2i and 2i + 1 of each half.
constexpr int HALF = DIM / 4;  // in words
struct Halves {
  u32 first, second;
};
DEVICE Halves rotate(Halves x, Halves weight, float2 cos, float2 sin) {
  float a = low(x.first), b = high(x.first), c = low(x.second), d = high(x.second);
  if (QK_NORM) {
    float squares = a * a + b * b + c * c + d * d;
    for (int mask = 16; mask; mask /= 2) squares += from_lane_xor(squares, mask);
    const float scale = rsqrtf(squares / DIM + float(NORM_EPS));
    a *= scale * low(weight.first), b *= scale * high(weight.first);
    c *= scale * low(weight.second), d *= scale * high(weight.second);
  }
  return {pack(a * cos.x - c * sin.x, b * cos.y - d * sin.y),
          pack(c * cos.x + a * sin.x, d * cos.y + b * sin.y)};
}
