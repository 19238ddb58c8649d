// Blocks of two kernels that share a multiprocessor take turns at memory. For each multiprocessor,
// `turns` has 128 bytes that start with the address of the weights being read there, or with 0.
#pragma once

DEVICE volatile u64* turn_here(u64* turns) { return turns + multiprocessor_index() % 256 * 16; }

// Only speed depends on the turn, so the wait has a limit.
DEVICE void take_turn(volatile u64* turn, u64 ours) {
  for (int tries = 0; tries < 200; ++tries, __nanosleep(100))
    if (const u64 holder = *turn; !holder || holder == ours) break;
  *turn = ours;
}
