// Takes each run's first token and its accepted drafts into its state. delta_step.cu has already
// written them behind the end of the logs, so only the counts and the convolution's history change.
//
// Layout. A run has BLOCKS_PER_RUN blocks. A thread copies four channels of the history, and the
// first ones also count for a head each.
#include "delta_slot.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    KERNEL(const Run* runs, const int* places, const bf16* saved, const u64* accepted, Slot* slots) {
  const int index = blockIdx.x / BLOCKS_PER_RUN;
  const int thread = blockIdx.x % BLOCKS_PER_RUN * THREADS + threadIdx.x;
  let_next_kernel_start();
  const Run run = runs[1 + index];
  const int start = places[run.first * PLACE_FIELDS + POSITION];
  wait_for_previous_kernel();
  if (!run.slot || thread >= CHANNELS / 4) return;

  Slot& slot = slots[run.slot];
  const int count = 1 + load_fresh((const u32*)(accepted + index));
  const u32 logged = thread < VALUE_HEADS ? slot.logs[thread].count : 0;
  u64 window[WIDTH] = {};
#pragma unroll
  for (int i = 0; i < WIDTH; ++i) {
    const int t = count - WIDTH + i;
    if (t >= 0) window[i] = ((const u64*)(saved + (run.first + t) * WHOLE_LINE))[thread];
  }
#pragma unroll
  for (int i = 0; i < WIDTH; ++i) {
    const int position = start + count - WIDTH + i;
    if (is_new(position, start)) ((u64*)slot.history(position))[thread] = window[i];
  }
  if (thread < VALUE_HEADS) slot.logs[thread].count = logged + count;
}
