// Dequantizes the codes of base/packed.py to pairs of BF16, by bit operations: the conversion
// instructions are too slow to keep up with memory. Include it after ptx.cuh.
#pragma once

constexpr u32 BF16_128 = 0x43004300;  // whose last 7 bits count in ones
constexpr u32 FP8_RESCALE = 0x7b807b80;  // 2^120, twice

// Two of a word's four FP8 numbers, which are too small by FP8_RESCALE once moved into place.
template <int FIRST, int SECOND>
DEVICE u32 fp8_bits(u32 word) {
  const u32 with_signs = pick_bytes(word, 0, 0x8080 | FIRST * 0x11 | SECOND * 0x1100);
  return with_signs << 4 & 0x87f087f0;
}
template <int FIRST, int SECOND>
DEVICE u32 fp8_pair(u32 word) { return multiply(fp8_bits<FIRST, SECOND>(word), FP8_RESCALE); }
DEVICE uint4 fp8_eight(u32 a, u32 b) {
  return {fp8_pair<0, 1>(a), fp8_pair<2, 3>(a), fp8_pair<0, 1>(b), fp8_pair<2, 3>(b)};
}

// Bytes do not fit BF16's 7 bits, so they go through the last 8 of a float.
template <int FIRST>
DEVICE u32 int8_pair(u32 word, u32 zero) {
  const auto counted = [](u32 bytes, int at) {
    return __uint_as_float(pick_bytes(bytes, 0x4b000000, 0x7440 | at));
  };
  return pack(counted(word, FIRST) - counted(zero, 0), counted(word, FIRST + 1) - counted(zero, 0));
}

// Columns 8t to 8t + 7 of a unit of 32. `word` holds their scale and zero. The scale is left to
// the sums, which are fewer, and in float32.
template <int WIDTH, bool IS_FP8>
DEVICE uint4 widen(const char* unit, int t, u32 word) {
  if constexpr (WIDTH == 8) {
    const uint2 b = ((const uint2*)unit)[t];
    if (IS_FP8) return fp8_eight(b.x, b.y);
    return {int8_pair<0>(b.x, word), int8_pair<2>(b.x, word), int8_pair<0>(b.y, word),
            int8_pair<2>(b.y, word)};
  } else {
    u32 pairs[4];
    constexpr int LOW = WIDTH == 4 ? 4 : 2;
    const u32* words = (const u32*)unit;
    const u32 low = WIDTH == 4 ? words[t] : words[t / 2] >> t % 2 * 8;
    const u32 top = WIDTH == 3 ? words[2] >> 4 * t << 2 : 0;
    const u32 zero = pick_bytes(word, BF16_128, 0x5050);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const u32 base = WIDTH == 3 ? mask_and_set(top >> i, 0x00040004, BF16_128) : BF16_128;
      pairs[i] = subtract(mask_and_set(low >> LOW * i, ((1 << LOW) - 1) * 0x10001, base), zero);
    }
    return {pairs[0], pairs[1], pairs[2], pairs[3]};
  }
}
