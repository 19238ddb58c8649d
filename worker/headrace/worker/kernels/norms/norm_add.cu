// residual = (residual + RMSNorm(update)) * scale, and the update becomes zeros. With TWO updates,
// each gets a norm of its own before their sum. A block takes a token, and a thread eight features.
//
// With PDL, the next product fetches its weights meanwhile.
#include "ptx.cuh"
#include "eight.cuh"

constexpr int PIECES = SIZE / 8, WARPS = THREADS / 32;
static_assert(SIZE % 8 == 0 && PIECES <= THREADS);

// Each call has its own `cells`, so that one barrier is enough.
DEVICE Eight normed(Eight x, uint4 weight, float (&cells)[WARPS]) {
  const float squares = warp_total(x.squares());
  if (threadIdx.x % 32 == 0) cells[threadIdx.x / 32] = squares;
  __syncthreads();
  float total = 0;
  for (const float part : cells) total += part;
  return x * rsqrtf(total * (1.f / SIZE) + float(NORM_EPS)) * Eight(weight);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    KERNEL(uint4* first, uint4* second, const uint4* first_norm, const uint4* second_norm,
           const uint4* norm, const bf16* scale, uint4* residual) {
  auto& cells = *(float(*)[3][WARPS])shared_memory();
  let_next_kernel_start();
  const bool inside = threadIdx.x < PIECES;
  const int piece = inside ? threadIdx.x : 0;
  const u64 at = u64(blockIdx.x) * PIECES + piece;
  const uint4 none = {}, weight = load_fresh(norm + piece);
  const uint4 first_weight = TWO ? load_fresh(first_norm + piece) : none;
  const uint4 second_weight = TWO ? load_fresh(second_norm + piece) : none;
  const float factor = scale ? low(*scale) : 1;
  wait_for_previous_kernel();

  const auto take = [&](const uint4* from) { return inside ? load_fresh(from + at) : none; };
  const uint4 one = take(first), other = TWO ? take(second) : none, before = take(residual);
  Eight update(one);
  if (TWO) update = normed(update, first_weight, cells[0]);
  if (TWO) update = update + normed(Eight(other), second_weight, cells[1]);
  update = normed(update, weight, cells[2]);
  if (!inside) return;
  residual[at] = ((Eight(before) + update) * factor).packed();
  first[at] = none;
  if (TWO) second[at] = none;
}
