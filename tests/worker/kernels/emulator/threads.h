// CUDA's threads on the CPU: each is a fiber, and one cluster of blocks runs at a time.
#pragma once
#include <setjmp.h>
#include <ucontext.h>

#include <deque>
#include <functional>
#include <map>
#include <utility>
#include <vector>

#include "builtins.h"

Index threadIdx, blockIdx, gridDim;

namespace emulator {

// Copies land only when they are awaited, so a missing wait reads poison.
using Copies = std::vector<std::function<void()>>;
struct Meeting { int arrived = 0, round = 0; };
struct CopyBarrier { int arrivals, missing, changes, bytes = 0, parity = 0; Copies copies; };
struct Warp { Meeting meeting; void* offers[32]; };
struct Block {
  std::vector<uint4> memory;
  Meeting meeting, named[16];
  Warp warps[32];
  std::map<const void*, CopyBarrier> barriers;
};
struct Thread {
  int index, rank;
  bool started = false, ended = false;
  const int* watched = nullptr;  // it sleeps while this equals `seen`
  int seen;
  jmp_buf resume;
  std::deque<Copies> copy_groups{1};
};

int threads_per_block;
std::vector<Block> blocks;
Meeting cluster_meeting;
Thread* self;
jmp_buf scheduler;
std::function<void()> body;

Block& block() { return blocks[self->rank]; }
Warp& warp() { return block().warps[self->index / 32]; }

void sleep_until_changed(const int& value) {
  self->watched = &value, self->seen = value;
  if (!_setjmp(self->resume)) _longjmp(scheduler, 1);
}

// True for the last to arrive, which goes on before the others wake.
bool meet(Meeting& meeting, int expected) {
  if (++meeting.arrived < expected) return sleep_until_changed(meeting.round), false;
  meeting = {0, meeting.round + 1};
  return true;
}

// Every lane offers a value, and one of them works on those of all lanes.
template <class T, class Work>
T with_warp(T mine, Work work) {
  warp().offers[self->index % 32] = &mine;
  if (meet(warp().meeting, 32)) work((T**)warp().offers);
  return mine;
}

__attribute__((noinline)) void resume(Thread& thread, char* stack, int stack_bytes) {
  self = &thread;
  if (_setjmp(scheduler)) return;
  if (thread.started) _longjmp(thread.resume, 1);
  thread.started = true;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stack, 0, size_t(stack_bytes)};
  makecontext(&context, [] { body(), self->ended = true, _longjmp(scheduler, 1); }, 0);
  setcontext(&context);
}

bool run_cluster(int first_block, int size, int shared_bytes) {
  constexpr int STACK_BYTES = 64 << 10;
  static char stacks[4096][STACK_BYTES];
  blocks.assign(size, {std::vector<uint4>(shared_bytes / 16, {~0u, ~0u, ~0u, ~0u})});
  std::vector<Thread> threads(size * threads_per_block);
  for (size_t ended = 0; ended < threads.size();) {
    bool stuck = true;
    for (int i = threads.size() - 1; i >= 0; --i) {
      Thread& thread = threads[i];
      if (thread.ended || (thread.watched && *thread.watched == thread.seen)) continue;
      threadIdx.x = thread.index = i % threads_per_block;
      blockIdx.x = first_block + (thread.rank = i / threads_per_block);
      resume(thread, stacks[i], STACK_BYTES);
      ended += thread.ended, stuck = false;
    }
    if (stuck) return false;
  }
  return true;
}

bool launch(Body kernel, const u64* arguments, int grid, int threads, int cluster, int bytes) {
  body = [=] { kernel(arguments); };
  gridDim.x = grid, threads_per_block = threads;
  for (int first = 0; first < grid; first += cluster)
    if (!run_cluster(first, cluster, bytes)) return false;
  return true;
}

}  // namespace emulator

void __syncthreads() { meet(emulator::block().meeting, emulator::threads_per_block); }
void __nanosleep(int) {  // the other threads get a turn
  emulator::self->watched = nullptr;
  if (!_setjmp(emulator::self->resume)) _longjmp(emulator::scheduler, 1);
}
void __syncwarp() { meet(emulator::warp().meeting, 32); }
