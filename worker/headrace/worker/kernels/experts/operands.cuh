// Reads the layout of tiled.py, and dequantizes it to the tensor cores' left operands. Weights are
// BF16, or have fewer BITS and a scale for each GROUP of columns. Include it after widen.cuh.
#pragma once

constexpr bool MXFP4 = FLOATING && BITS == 4;
constexpr int SPAN_STEPS = GROUP > 64 ? GROUP / 64 : 1, STEP_GROUPS = GROUP < 64 ? 64 / GROUP : 1;
// A floating code whose bits are moved into a BF16 is too small by 2^126 or 2^120. Its scale makes
// up for all of that but this much, and so stays in range. The sums get the rest.
constexpr float SHORTFALL = FLOATING ? 0x1p40f : 1;

struct Span {
  uint4 codes[SPAN_STEPS][BITS / 4][128];
#if BITS < 16
  u32 scales[32][MXFP4 ? 1 : 2 * STEP_GROUPS];  // by group, then row; MXFP4's are bytes
#endif
};

// One of a word's four pairs of FP4 codes, as BF16. tiled.py places them so that few steps do it.
DEVICE u32 fp4_bits(u32 word, int pair) {
  if (pair == 3) return mask_and_set(word >> 8, 0x00400040, word & 0x81808180);
  return (pair == 0 ? word << 6 : pair == 1 ? word << 2 : word >> 4 | word << 28) & 0x81c081c0;
}

// The thread's operands for one step of 64 columns. Each has two pairs of each of its two rows.
DEVICE void load_operands(const Span& span, int step, uint4 (&operands)[4]) {
  const int thread = threadIdx.x % 128;
  uint4 loaded[BITS / 4];
#pragma unroll
  for (int i = 0; i < BITS / 4; ++i) loaded[i] = span.codes[step][i][thread];
#pragma unroll
  for (int k = 0; k < 4; ++k) {
#if BITS == 16
    operands[k] = loaded[k];
#else
    const u32* codes = &loaded[k * BITS / 16].x + k * BITS / 4 % 4;
    const u32* scales = span.scales[thread / 4];
    const auto pair = [&](int i) {
      const int at = 2 * (k * STEP_GROUPS / 4) + i % 2;
      if constexpr (MXFP4) {
        const u32 exponent = pick_bytes(scales[0], 0, 0x4440 | at);
        return multiply(fp4_bits(codes[0], i), (exponent + 86) * 0x00800080);
      } else if constexpr (FLOATING) {
        // In two halves, since a scale rounded to BF16 would be off for a whole block.
        const float scale = __uint_as_float(scales[at]) * 0x1p80f;
        const u32 most = pack(scale, scale), rest = pack(scale - low(most), scale - low(most));
        const u32 bits = i % 2 ? fp8_bits<2, 3>(codes[i / 2]) : fp8_bits<0, 1>(codes[i / 2]);
        return multiply_add(bits, most, multiply(bits, rest));
      } else {
        const u32 word = scales[at];
        const float scale = __uint_as_float(word & ~0xffu);
        const u32 steps = BITS == 4 ? subtract(mask_and_set(codes[0] >> 4 * i, 0xf000f, BF16_128),
                                               pick_bytes(word, BF16_128, 0x5050))
                          : i % 2   ? int8_pair<2>(codes[i / 2], word)
                                    : int8_pair<0>(codes[i / 2], word);
        return multiply(steps, pack(scale, scale));
      }
    };
    operands[k] = {pair(0), pair(1), pair(2), pair(3)};
#endif
  }
}
