// Rounds to FP8 (e4m3) without the instruction, which Ampere lacks. So does `narrow` in fp8.py.
#pragma once

// Saturates, and rounds to the nearest even. NaN stays NaN.
DEVICE u32 narrow(float value) {
  if (value != value) return 0x7f;
  const u32 size = __float_as_uint(fminf(fabsf(value), 448) * 0x1p-120f);
  return (size + 0x7ffff + (size >> 20 & 1)) >> 20 | (__float_as_uint(value) >> 24 & 0x80);
}
