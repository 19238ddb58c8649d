// Adds each token's experts' results to its residual: weighed, in the order of the choice, and in
// float32. It also clears the routing's counts. A thread takes eight features of a token.
//
// With PDL it looks its rows up while the last product still runs, and lets the next layer's first
// product fetch its weights meanwhile. There may be more blocks than have work: one on each SM
// leaves room for only one block of that product, or else the first SMs to finish would get two.
#include "ptx.cuh"
#include "eight.cuh"

constexpr int PIECES = SIZE / 8;

extern "C" __global__ void __launch_bounds__(THREADS)
    KERNEL(const uint4* results, int* counts, const u32* starts, const u32* picks,
           const u32* weights, const uint4* shared, const u32* shared_weights, uint4* residual,
           int tokens) {
  let_next_kernel_start();
  const int at = blockIdx.x * THREADS + threadIdx.x, token = min(at / PIECES, tokens - 1);
  int rows[CHOSEN];
  float shares[CHOSEN];
#pragma unroll
  for (int i = 0; i < CHOSEN; ++i) {
    rows[i] = load_fresh(picks + token * CHOSEN + i);
    shares[i] = __uint_as_float(load_fresh(weights + token * CHOSEN + i)) * float(OUT_SCALE);
  }
  for (int& row : rows)
    if (row >= 0) row = load_fresh(starts + row % EXPERTS) + row / EXPERTS;
  const float of_shared = shared ? __uint_as_float(load_fresh(shared_weights + token)) : 0;
  wait_for_previous_kernel();
  for (int expert = at; expert < EXPERTS; expert += gridDim.x * THREADS) counts[expert] = 0;
  if (at >= tokens * PIECES) return;

  uint4 parts[CHOSEN] = {}, shared_part = {};
  if (shared) shared_part = load_fresh(shared + at);
#pragma unroll
  for (int i = 0; i < CHOSEN; ++i)
    if (rows[i] >= 0) parts[i] = load_fresh(results + u64(rows[i]) * PIECES + at % PIECES);
  const Eight before(load_fresh(residual + at));
  Eight sum = Eight(shared_part) * of_shared;
#pragma unroll
  for (int i = 0; i < CHOSEN; ++i)
    if (rows[i] >= 0) sum = sum + Eight(parts[i]) * shares[i];
  residual[at] = (before + sum).packed();
}
