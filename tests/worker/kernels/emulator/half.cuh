// The kernels' half.cuh, in plain C++. What involves other threads is in instructions.cc.
#pragma once
#include "warpgroup.cuh"

u32 pack_halves(float low, float high);
float2 unpack_halves(u32 pair);
DEVICE float quick_tanh(float x) { return unpack_halves(pack_halves(tanhf(x), 0)).x; }
void mma_of_halves(float (&c)[4], uint4 a, u32 b0, u32 b1);
DEVICE void store_matrices_transposed(bf16* row, uint4 m) {
  store_matrices((uint4*)row, {transpose(m.x), transpose(m.y), transpose(m.z), transpose(m.w)});
}
