// What the attention kernels share: a head's vectors, and their place in the pool. Its defines come
// from heads.py; GROUP is the query heads of one KV head (GQA). Include it after ptx.cuh.
#pragma once
#include "widen.cuh"

#if FP8
using Stored = unsigned char;
#else
using Stored = bf16;
#endif
constexpr int HEADS = KV_HEADS * GROUP, QKV_WORDS = QKV_VECTORS * DIM / 2;
constexpr int PIECE = 16 / sizeof(Stored);  // features in 16 bytes
constexpr float NOTHING = -1e30f, LOG2_E = 1.44269504f;

// Where a token's key is in the pool. Its value is VALUE_OFFSET further on. Eight tokens are
// adjacent at every block size.
constexpr int VALUE_OFFSET = KV_HEADS * BLOCK_SIZE * DIM;
DEVICE u64 key_offset(int block, int kv_head, int token) {
  return u64(block) * 2 * VALUE_OFFSET + (kv_head * BLOCK_SIZE + token % BLOCK_SIZE) * DIM;
}
DEVICE u64 key_offset(const int* blocks, int kv_head, int token) {
  return key_offset(blocks[token / BLOCK_SIZE], kv_head, token);
}

// A product of a query and a key, with the soft cap on it. CAP is in the same units: before SCALE.
DEVICE float capped(float score) {
  if (!CAP) return score;
  // The tanh instruction has 11 bits, too few beside a cap of 50.
  const float grown = power_of_two(score * float(2 * LOG2_E / (CAP ? CAP : 1)));
  return float(CAP) - __fdividef(float(2 * CAP), grown + 1);
}

// A warp's view of one head's vector. A word is two features, and RoPE turns a word of its first
// half with one of its second: lane i holds such pairs i, i + 32 and so on. Words past ROTARY_DIM
// are paired too, and turned by no angle. Lanes from HALF on must hold zeros.
constexpr int HALF = DIM / 4, TURNED = ROTARY_DIM / 4, PAIRS = (HALF + 31) / 32;
DEVICE int pair_index(int i) { return threadIdx.x % 32 % HALF + 32 * i; }
DEVICE bool is_turned(int pair) { return TURNED == HALF || pair < TURNED; }

struct Angles {
  float2 cos[PAIRS], sin[PAIRS];
  DEVICE void load(const float* rope, int position) {
    const float2* row = (const float2*)(rope + u64(position) * ROTARY_DIM);
#pragma unroll
    for (int i = 0; i < PAIRS; ++i) {
      cos[i] = {1, 1}, sin[i] = {0, 0};
      if (const int at = pair_index(i); is_turned(at)) cos[i] = row[at], sin[i] = row[TURNED + at];
    }
  }
};

struct Vector {
  u32 first[PAIRS] = {}, second[PAIRS] = {};

  // Calls `take` with each word that this lane holds, and its index in the head.
  template <class Take>
  DEVICE void for_each_word(Take take) {
#pragma unroll
    for (int i = 0; i < PAIRS; ++i) {
      const int pair = pair_index(i);
      take(first[i], is_turned(pair) ? pair : TURNED + pair);
      take(second[i], is_turned(pair) ? TURNED + pair : HALF + pair);
    }
  }
  DEVICE void load(const u32* from) {
    for_each_word([&](u32& word, int at) { word = from[at]; });
  }
  DEVICE void load_fresh(const u32* from) {
    for_each_word([&](u32& word, int at) { word = ::load_fresh(from + at); });
  }
  DEVICE void store(u32* to) {
    for_each_word([&](u32 word, int at) { to[at] = word; });
  }

  DEVICE float inverse_rms() const {
    float squares;
#pragma unroll
    for (int i = 0; i < PAIRS; ++i) {
      const float a = low(first[i]), b = high(first[i]), c = low(second[i]), d = high(second[i]);
      const float four = a * a + b * b + c * c + d * d;
      squares = i ? squares + four : four;
    }
    for (int mask = 16; mask; mask /= 2) squares += from_lane_xor(squares, mask);
    return rsqrtf(squares / DIM + float(NORM_EPS));
  }
  // For a value.
  DEVICE void norm() {
    const float scale = inverse_rms();
    for_each_word([&](u32& word, int) { word = pack(low(word) * scale, high(word) * scale); });
  }
  // For a query or a key. With QK_NORM it is first normed.
  DEVICE void rotate(Vector weight, const Angles& angles) {
    const float scale = QK_NORM ? inverse_rms() : 1;
#pragma unroll
    for (int i = 0; i < PAIRS; ++i) {
      float a = low(first[i]), b = high(first[i]), c = low(second[i]), d = high(second[i]);
      if (QK_NORM) {
        a *= scale * low(weight.first[i]), b *= scale * high(weight.first[i]);
        c *= scale * low(weight.second[i]), d *= scale * high(weight.second[i]);
      }
      const float2 cos = angles.cos[i], sin = angles.sin[i];
      first[i] = pack(a * cos.x - c * sin.x, b * cos.y - d * sin.y);
      second[i] = pack(c * cos.x + a * sin.x, d * cos.y + b * sin.y);
    }
  }
};
