// The driver's calls for virtual memory and IPC, on the host's memory. It is compiled against
// cuda.h, so signatures and layouts are the real ones, and it refuses what the driver would.

#define _GNU_SOURCE
#include <cuda.h>
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define REQUIRE(holds) if (!(holds)) return CUDA_ERROR_INVALID_VALUE
enum { PAGE = 2 << 20, MOST = 256 };

// The test reads and sets these.
size_t free_bytes = 1 << 30;
int handles, reserved, opened, contexts, synchronized;

static struct Allocation { CUdeviceptr base; size_t size; int file, is_import; } all[MOST];
static int count;

static CUdeviceptr attach(int file, size_t size, int is_import) {
  void *base = mmap(0, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  all[count++] = (struct Allocation){(CUdeviceptr)base, size, file, is_import};
  return (CUdeviceptr)base;
}

static struct Allocation *around(CUdeviceptr address) {
  for (int each = 0; each < count; ++each)
    if (address - all[each].base < all[each].size) return &all[each];
  return 0;
}

static int on_card(CUmemLocation at) { return at.type == CU_MEM_LOCATION_TYPE_DEVICE && !at.id; }

static int is_plain(const CUmemAllocationProp *kind) {
  return kind->type == CU_MEM_ALLOCATION_TYPE_PINNED && on_card(kind->location) &&
         !kind->requestedHandleTypes && !kind->win32HandleMetaData;
}

static int blank(CUdeviceptr address, size_t size) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
  return mmap((void *)address, size, PROT_NONE, flags, -1, 0) != MAP_FAILED;
}

CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult *status) {
  char newer[100];
  snprintf(newer, sizeof newer, "%s_v2", name);
  void *self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  *function = dlsym(self, newer) ?: dlsym(self, name);
  return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationGranularity(size_t *page, const CUmemAllocationProp *kind,
                                       CUmemAllocationGranularity_flags option) {
  REQUIRE(is_plain(kind));
  return *page = PAGE, CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr *address, size_t size, size_t alignment,
                             CUdeviceptr wanted, unsigned long long flags) {
  REQUIRE(size && size % PAGE == 0 && alignment % PAGE == 0 && !wanted && !flags);
  *address = (CUdeviceptr)mmap(0, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return ++reserved, CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t size) {
  REQUIRE(!munmap((void *)address, size));
  return --reserved, CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size,
                     const CUmemAllocationProp *kind, unsigned long long flags) {
  REQUIRE(size % PAGE == 0 && is_plain(kind) && !flags);
  if (size > free_bytes) return CUDA_ERROR_OUT_OF_MEMORY;
  return *handle = size, ++handles, CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) { return --handles, CUDA_SUCCESS; }

CUresult cuMemMap(CUdeviceptr address, size_t size, size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long flags) {
  REQUIRE(handle == size && !offset && !flags && blank(address, size));
  return free_bytes -= size, CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t size, const CUmemAccessDesc *access, size_t n) {
  REQUIRE(n == 1 && on_card(access->location));
  REQUIRE(access->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
  REQUIRE(!mprotect((void *)address, size, PROT_READ | PROT_WRITE));
  return memset((void *)address, 0xFF, size), CUDA_SUCCESS;
}

// From here on, a touch is a segmentation fault.
CUresult cuMemUnmap(CUdeviceptr address, size_t size) {
  REQUIRE(size % PAGE == 0 && blank(address, size));
  return free_bytes += size, CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t size) {
  int file = memfd_create("allocation", 0);
  REQUIRE(!ftruncate(file, size));
  return *address = attach(file, size, 0), CUDA_SUCCESS;
}

CUresult cuMemGetAddressRange(CUdeviceptr *base, size_t *size, CUdeviceptr address) {
  struct Allocation *found = around(address);
  if (!found) return CUDA_ERROR_NOT_FOUND;
  return *base = found->base, *size = found->size, CUDA_SUCCESS;
}

// A handle is zeros up to its last byte, so that one cut short is noticed.
CUresult cuIpcGetMemHandle(CUipcMemHandle *handle, CUdeviceptr address) {
  struct Allocation *found = around(address);
  REQUIRE(contexts == 2 && found && found->base == address);
  *handle = (CUipcMemHandle){0};
  return handle->reserved[CU_IPC_HANDLE_SIZE - 1] = 1 + (found - all), CUDA_SUCCESS;
}

CUresult cuIpcOpenMemHandle(CUdeviceptr *address, CUipcMemHandle handle, unsigned flags) {
  int index = handle.reserved[CU_IPC_HANDLE_SIZE - 1] - 1;
  REQUIRE(flags == CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
  if (index < 0 || index >= count) return CUDA_ERROR_INVALID_HANDLE;
  for (int each = 0; each < count; ++each)
    if (all[each].is_import && all[each].file == all[index].file) return CUDA_ERROR_ALREADY_MAPPED;
  return *address = attach(all[index].file, all[index].size, 1), ++opened, CUDA_SUCCESS;
}

CUresult cuIpcCloseMemHandle(CUdeviceptr address) {
  struct Allocation *found = around(address);
  REQUIRE(found && found->is_import && blank(address, found->size));
  return *found = (struct Allocation){0}, --opened, CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) { return *device = ordinal, CUDA_SUCCESS; }

// Older headers declare this version only by its suffix.
CUresult cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice device) {
  return memset(uuid->bytes, 0xAB, sizeof uuid->bytes), CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
  return *context = (CUcontext)all, ++contexts, CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) { return --contexts, CUDA_SUCCESS; }

CUresult cuCtxPushCurrent(CUcontext context) {
  REQUIRE(context == (CUcontext)all);
  return ++contexts, CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context) { return --contexts, CUDA_SUCCESS; }

CUresult cuCtxSynchronize(void) { return synchronized += contexts == 2, CUDA_SUCCESS; }
