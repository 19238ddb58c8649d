// CUDA's threads on the CPU: each is a fiber, and one cluster of blocks runs at a time.
#pragma once

#define __global__
#define __launch_bounds__(...)
using std::max, std::min;
using u32 = unsigned;
using u64 = unsigned long long;
using bf16 = unsigned short;
struct alignas(8) uint2 { u32 x, y; };
struct alignas(16) uint4 { u32 x, y, z, w; };
struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };

namespace emulator {

// Copies land only when they are awaited, so a missing wait reads poison.
using Copies = std::vector<std::function<void()>>;
struct Meeting { int arrived = 0, round = 0; };
struct CopyBarrier { int arrivals, missing, bytes = 0, parity = 0; Copies copies; };
struct Warp { Meeting meeting; const void* offers[32]; };
struct Block {
  std::vector<uint4> memory;
  Meeting meeting, named[16];
  Warp warps[32];
  std::map<const void*, CopyBarrier> barriers;
};
struct Thread {
  int index, rank;
  bool started = false, ended = false;
  jmp_buf resume;
  std::deque<Copies> copy_groups{1};
};

inline struct { int x; } threadIdx, blockIdx, gridDim;
inline int threads_per_block;
inline std::vector<Block> blocks;
inline Meeting cluster_meeting;
inline Thread* self;
inline jmp_buf scheduler;
inline std::function<void()> body;
inline long progress;

inline Block& block() { return blocks[self->rank]; }
inline Warp& warp() { return block().warps[self->index / 32]; }
inline int lane() { return self->index % 32; }
inline void pause() { if (!_setjmp(self->resume)) _longjmp(scheduler, 1); }

inline void meet(Meeting& meeting, int expected) {
  const int round = meeting.round;
  ++progress;
  if (++meeting.arrived == expected) meeting = {0, round + 1};
  while (meeting.round == round) pause();
}

// Every lane offers a value, and computes its result from those of all lanes.
template <class T, class Compute>
auto with_warp(T mine, Compute compute) {
  warp().offers[lane()] = &mine;
  meet(warp().meeting, 32);
  const auto result = compute([](int from) -> const T& { return *(const T*)warp().offers[from]; });
  meet(warp().meeting, 32);
  return result;
}

__attribute__((noinline)) inline void resume(Thread& thread, char* stack, int stack_bytes) {
  self = &thread;
  if (_setjmp(scheduler)) return;
  if (thread.started) _longjmp(thread.resume, 1);
  thread.started = true;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stack, 0, size_t(stack_bytes)};
  makecontext(&context, [] { body(), self->ended = true, ++progress, pause(); }, 0);
  setcontext(&context);
}

// False if the threads wait for one another forever.
inline bool run_cluster(int first_block, int size) {
  constexpr int STACK_BYTES = 64 << 10;
  static std::vector<char> stacks(8 * 1024 * STACK_BYTES / 2);
  blocks.assign(size, {std::vector<uint4>(SHARED_BYTES / 16, {~0u, ~0u, ~0u, ~0u})});
  std::vector<Thread> threads(size * threads_per_block);
  for (size_t ended = 0; ended < threads.size();) {
    const long before = progress;
    ended = 0;
    for (int i = threads.size() - 1; i >= 0; --i) {
      threadIdx.x = threads[i].index = i % threads_per_block;
      blockIdx.x = first_block + (threads[i].rank = i / threads_per_block);
      if (!threads[i].ended) resume(threads[i], &stacks[i * STACK_BYTES], STACK_BYTES);
      ended += threads[i].ended;
    }
    if (progress == before) return false;
  }
  return true;
}

template <class... Parameters>
bool launch(void (*kernel)(Parameters...), int grid, int threads, int cluster, const u64* words) {
  body = [=] {
    const u64* word = words;
    std::apply(kernel, std::tuple<Parameters...>{(Parameters)*word++...});
  };
  gridDim.x = grid, threads_per_block = threads;
  for (int first = 0; first < grid; first += cluster)
    if (!run_cluster(first, cluster)) return false;
  return true;
}

}  // namespace emulator

using emulator::blockIdx, emulator::gridDim, emulator::threadIdx;
inline void __syncthreads() { meet(emulator::block().meeting, emulator::threads_per_block); }
inline void __syncwarp() { meet(emulator::warp().meeting, 32); }
inline float __uint_as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
inline u32 __float_as_uint(float value) { return __builtin_bit_cast(u32, value); }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline void __nanosleep(int) {}
#define __expf expf
#define __fdividef(a, b) ((a) / (b))
