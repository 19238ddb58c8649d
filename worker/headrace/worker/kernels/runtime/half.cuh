// The instructions for float16, which has three more bits than BF16. Include it after ptx.cuh.
#pragma once

DEVICE u32 pack_halves(float low, float high) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
DEVICE float2 unpack_halves(u32 pair) {
  float2 both;
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
      : "=f"(both.x), "=f"(both.y)
      : "r"(pair));
  return both;
}
// It is promised only float16's 11 bits.
DEVICE float quick_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}
// As ptx.cuh's mma.
DEVICE void mma_of_halves(float (&c)[4], uint4 a, u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7},"
      " {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}
// The reverse of ptx.cuh's load_matrices_transposed. Only Hopper has it.
DEVICE void store_matrices_transposed(bf16* row, uint4 m) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                   shared_address(row)), "r"(m.x), "r"(m.y), "r"(m.z), "r"(m.w)
               : "memory");
}
