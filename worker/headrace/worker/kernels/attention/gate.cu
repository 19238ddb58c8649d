// Gated attention's last step: multiplies the result by the sigmoid of the gates, which are the end
// of each token's line in `qkv`. A thread takes eight features.
//
// With PDL, the next product goes on fetching its weights meanwhile.
#include "ptx.cuh"
#include "eight.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    KERNEL(const uint4* qkv, uint4* attended, int tokens) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const int at = blockIdx.x * THREADS + threadIdx.x;
  if (at >= tokens * PIECES) return;
  const Eight gates(load_fresh(qkv + u64(at / PIECES + 1) * LINE_PIECES - PIECES + at % PIECES));
  const Eight x(load_fresh(attended + at));
  const auto gated = [&](int i) { return __fdividef(x.values[i], 1 + __expf(-gates.values[i])); };
  attended[at] = Eight::each(gated).packed();
}
