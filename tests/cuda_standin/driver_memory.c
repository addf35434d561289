/* Stand-in libcuda.so.1: memory. Device memory is address space that cannot be touched.
 *
 * With $STANDIN_SLOW_MS, each call that takes or gives back device memory needs that long.
 */
#include "books.h"
#include "driver.h"
#include <cuda.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum kind { ON_DEVICE, FROM_POOL, MANAGED, PINNED, REGISTERED };

struct block {
    struct block *next;
    char *start;
    size_t bytes;
    int device;
    enum kind kind;
};

static struct block *blocks;
static size_t pool_bytes[MAX_GPUS], pool_peak_bytes[MAX_GPUS];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static char *address_space(size_t bytes, int access) {
    char *start = mmap(NULL, bytes, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return start == MAP_FAILED ? NULL : start;
}

static void take_time(void) {
    size_t milliseconds = setting("STANDIN_SLOW_MS", 0);
    if (milliseconds)
        usleep(milliseconds * 1000);
}

static bool take(int device, size_t bytes) {
    bool fits = books_take(gpu_of(device), bytes);
    take_time();
    return fits;
}

static void give_back(int device, size_t bytes) {
    take_time();
    books_give_back(gpu_of(device), bytes);
}

static bool is_on_device(enum kind kind) {
    return kind == ON_DEVICE || kind == FROM_POOL;
}

static void remember(char *start, size_t bytes, int device, enum kind kind) {
    struct block *block = malloc(sizeof *block);
    pthread_mutex_lock(&lock);
    *block = (struct block){blocks, start, bytes, device, kind};
    blocks = block;
    if (kind == FROM_POOL && (pool_bytes[device] += bytes) > pool_peak_bytes[device])
        pool_peak_bytes[device] = pool_bytes[device];
    pthread_mutex_unlock(&lock);
}

static CUresult allocate(void *result, size_t bytes, int device, enum kind kind) {
    if (bytes == 0)
        return CUDA_ERROR_INVALID_VALUE;
    if (!has_context(device) || (is_on_device(kind) && !take(device, bytes)))
        return CUDA_ERROR_OUT_OF_MEMORY;
    char *start = address_space(bytes, is_on_device(kind) ? PROT_NONE : PROT_READ | PROT_WRITE);
    if (!start)
        return CUDA_ERROR_OUT_OF_MEMORY;
    remember(start, bytes, device, kind);
    *(char **)result = start;
    return CUDA_SUCCESS;
}

static CUresult release(void *start) {
    pthread_mutex_lock(&lock);
    struct block **link = &blocks;
    while (*link && (*link)->start != start)
        link = &(*link)->next;
    struct block *block = *link;
    if (block) {
        *link = block->next;
        if (block->kind == FROM_POOL)
            pool_bytes[block->device] -= block->bytes;
    }
    pthread_mutex_unlock(&lock);
    if (!block)
        return start ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
    if (is_on_device(block->kind))
        give_back(block->device, block->bytes);
    if (block->kind != REGISTERED)
        munmap(block->start, block->bytes);
    free(block);
    return CUDA_SUCCESS;
}

CUresult cuMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
    int device = use_current_device();
    *total_bytes = gpu_size();
    *free_bytes = gpu_size() - books_used(gpu_of(device));
    return has_context(device) ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemAlloc(CUdeviceptr *result, size_t bytes) {
    return allocate(result, bytes, use_current_device(), ON_DEVICE);
}

CUresult cuMemAllocPitch(CUdeviceptr *result, size_t *pitch, size_t width, size_t height,
                         unsigned element_bytes) {
    *pitch = (width + 511) / 512 * 512;
    return cuMemAlloc(result, *pitch * height);
}

CUresult cuMemAllocManaged(CUdeviceptr *result, size_t bytes, unsigned flags) {
    return allocate(result, bytes, use_current_device(), MANAGED);
}

CUresult cuMemFree(CUdeviceptr start) {
    use_current_device();
    return release((void *)start);
}

CUresult cuMemHostAlloc(void **result, size_t bytes, unsigned flags) {
    return allocate(result, bytes, use_current_device(), PINNED);
}

CUresult cuMemFreeHost(void *start) {
    return release(start);
}

CUresult cuMemHostRegister(void *start, size_t bytes, unsigned flags) {
    remember(start, bytes, use_current_device(), REGISTERED);
    return CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void *start) {
    return release(start);
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr address) {
    pthread_mutex_lock(&lock);
    struct block *block = blocks;
    while (block && address - (CUdeviceptr)block->start >= block->bytes)
        block = block->next;
    if (block && attribute == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL)
        *(int *)value = block->device;
    else if (block)
        *(int *)value = block->kind >= PINNED ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
    pthread_mutex_unlock(&lock);
    return block ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

/* Stream-ordered allocation. A pool is its device's counter, and caches nothing. */

CUresult cuDeviceGetDefaultMemPool(CUmemoryPool *pool, CUdevice device) {
    *pool = (CUmemoryPool)&pool_bytes[device];
    return CUDA_SUCCESS;
}

static int device_of(CUmemoryPool pool) {
    return (int)((size_t *)pool - pool_bytes);
}

CUresult cuMemAllocAsync(CUdeviceptr *result, size_t bytes, CUstream stream) {
    return allocate(result, bytes, use_current_device(), FROM_POOL);
}

CUresult cuMemAllocFromPoolAsync(CUdeviceptr *result, size_t bytes, CUmemoryPool pool,
                                 CUstream stream) {
    return allocate(result, bytes, device_of(pool), FROM_POOL);
}

CUresult cuMemFreeAsync(CUdeviceptr start, CUstream stream) {
    return release((void *)start);
}

CUresult cuMemPoolGetAttribute(CUmemoryPool pool, CUmemPool_attribute attribute, void *value) {
    bool peak = attribute == CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH ||
                attribute == CU_MEMPOOL_ATTR_USED_MEM_HIGH;
    *(cuuint64_t *)value = (peak ? pool_peak_bytes : pool_bytes)[device_of(pool)];
    return CUDA_SUCCESS;
}

/* Virtual memory management, which expandable segments use. A handle's memory goes back when the
 * handle is released, even if it is still mapped. */

struct handle {
    CUmemAllocationProp properties;
    size_t bytes;
};

static bool is_device_memory(const CUmemAllocationProp *properties) {
    return properties->location.type == CU_MEM_LOCATION_TYPE_DEVICE;
}

CUresult cuMemGetAllocationGranularity(size_t *bytes, const CUmemAllocationProp *properties,
                                       CUmemAllocationGranularity_flags flags) {
    *bytes = 2 * MIB;
    return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr *result, size_t bytes, size_t alignment,
                             CUdeviceptr wanted, unsigned long long flags) {
    *result = (CUdeviceptr)address_space(bytes, PROT_NONE);
    return *result ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemAddressFree(CUdeviceptr start, size_t bytes) {
    return munmap((void *)start, bytes) == 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *result, size_t bytes,
                     const CUmemAllocationProp *properties, unsigned long long flags) {
    if (is_device_memory(properties) && !take(properties->location.id, bytes))
        return CUDA_ERROR_OUT_OF_MEMORY;
    struct handle *handle = malloc(sizeof *handle);
    *handle = (struct handle){*properties, bytes};
    *result = (CUmemGenericAllocationHandle)handle;
    return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle released) {
    struct handle *handle = (struct handle *)released;
    if (is_device_memory(&handle->properties))
        give_back(handle->properties.location.id, handle->bytes);
    free(handle);
    return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationPropertiesFromHandle(CUmemAllocationProp *properties,
                                                CUmemGenericAllocationHandle handle) {
    *properties = ((struct handle *)handle)->properties;
    return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr start, size_t bytes, size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long flags) {
    return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr start, size_t bytes) {
    return CUDA_SUCCESS;
}
