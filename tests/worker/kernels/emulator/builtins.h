// What CUDA gives a kernel. Each kernel is compiled with only this and our .cuh files, which
// declare more than they define: the standard containers would double the time that takes.
#ifndef EMULATOR_BUILTINS
#define EMULATOR_BUILTINS
#include <assert.h>
#include <math.h>
#include <string.h>

#define __global__
#define __launch_bounds__(...)
#define __expf expf
#define __fdividef(a, b) ((a) / (b))
using u32 = unsigned;
using u64 = unsigned long long;
using bf16 = unsigned short;
struct alignas(8) uint2 { u32 x, y; };
struct alignas(16) uint4 { u32 x, y, z, w; };
struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
struct Index { int x; };
extern Index threadIdx, blockIdx, gridDim;

template <class T>
constexpr T min(T a, T b) { return b < a ? b : a; }
template <class T>
constexpr T max(T a, T b) { return a < b ? b : a; }
void __syncthreads();
void __syncwarp();
inline float __uint_as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
inline u32 __float_as_uint(float value) { return __builtin_bit_cast(u32, value); }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
void __nanosleep(int);
inline void __trap() { assert(!"the kernel trapped"); }

namespace emulator {

using Body = void (*)(const u64* arguments);
// False if the threads wait for one another forever.
bool launch(Body body, const u64* arguments, int grid, int threads, int cluster, int shared_bytes);

template <class... Parameters>
void call(void (*kernel)(Parameters...), const u64* word) {
  struct InOrder {  // braces evaluate from left to right
    InOrder(void (*kernel)(Parameters...), Parameters... values) { kernel(values...); }
  } call{kernel, (Parameters)*word++...};
}

}  // namespace emulator
#endif
