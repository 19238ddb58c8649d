// Copies a layer's states into their columns of a draft head's input. A piece has 16 bytes.
//
// Unlike a plain copy, it lets the next layer's product go on fetching its weights (PDL). For that
// it stands in the chain as a product does, with a block and half the shared memory on every SM.
// An SM left without a block would get two of the next kernel, and of every one after it.
#include "ptx.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    KERNEL(const uint4* states, uint4* out, int tokens, int pieces, int pitch) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  for (int at = blockIdx.x * THREADS + threadIdx.x; at < tokens * pieces; at += gridDim.x * THREADS)
    out[u64(at / pieces) * pitch + at % pieces] = load_fresh(states + at);
}
