/* Stand-in libcudart. No kernel runs, and whatever is read from a device is zero.
 *
 * It reaches the driver as the real one does: dlopen, dlsym, then cuGetProcAddress, which it asks
 * for itself first. The runtime's error codes equal the driver's for all that can go wrong here.
 */
#include "books.h"
#include "cuda_11.h"
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

static _Thread_local cudaError_t last_error;

static void *entry_point(const char *name, int version) {
    static __typeof__(&cuGetProcAddress_v2) look_up;
    if (!look_up) {
        __typeof__(look_up) first = dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuGetProcAddress_v2");
        first("cuGetProcAddress", (void **)&look_up, 12000, 0, NULL);
    }
    void *function;
    look_up(name, &function, version, 0, NULL);
    return function;
}

/* The driver's function of this name, with its true type. */
#define DRIVER(name)                                                                               \
    ({                                                                                             \
        static __typeof__(&name) function;                                                         \
        function ? function : (function = entry_point(#name, 12000));                              \
    })

static cudaError_t noted(CUresult result) {
    return result == CUDA_SUCCESS ? cudaSuccess : (last_error = (cudaError_t)result);
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *status) {
    *function = entry_point(name, (int)version);
    if (status)
        *status = cudaDriverEntryPointSuccess;
    return cudaSuccess;
}

#if CUDA_VERSION < 12000
cudaError_t cudaGetDriverEntryPoint(const char *name, void **function, unsigned long long flags) {
    return cudaGetDriverEntryPointByVersion(name, function, CUDART_VERSION, flags, NULL);
}
#else
cudaError_t cudaGetDriverEntryPoint(const char *name, void **function, unsigned long long flags,
                                    enum cudaDriverEntryPointQueryResult *status) {
    return cudaGetDriverEntryPointByVersion(name, function, CUDART_VERSION, flags, status);
}
#endif

/* Errors and versions */

cudaError_t cudaPeekAtLastError(void) {
    return last_error;
}

cudaError_t cudaGetLastError(void) {
    cudaError_t error = last_error;
    last_error = cudaSuccess;
    return error;
}

const char *cudaGetErrorString(cudaError_t error) {
    return error == cudaErrorMemoryAllocation ? "out of memory" : "stand-in error";
}

const char *cudaGetErrorName(cudaError_t error) {
    return cudaGetErrorString(error);
}

cudaError_t cudaDriverGetVersion(int *version) {
    return noted(DRIVER(cuDriverGetVersion)(version));
}

cudaError_t cudaRuntimeGetVersion(int *version) {
    *version = CUDART_VERSION;
    return cudaSuccess;
}

/* Devices */

cudaError_t cudaGetDeviceCount(int *count) {
    return noted(DRIVER(cuDeviceGetCount)(count));
}

cudaError_t cudaGetDevice(int *device) {
    return noted(DRIVER(cuCtxGetDevice)(device));
}

cudaError_t cudaSetDevice(int device) {
    CUcontext context;
    CUresult result = DRIVER(cuDevicePrimaryCtxRetain)(&context, device);
    return noted(result == CUDA_SUCCESS ? DRIVER(cuCtxSetCurrent)(context) : result);
}

/* The limits are those of an A100. torch divides by several of them. */
cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
    *properties = (struct cudaDeviceProp){
        .name = GPU_NAME,
        .major = 8,
        .warpSize = 32,
        .multiProcessorCount = 108,
        .maxThreadsPerBlock = 1024,
        .maxThreadsPerMultiProcessor = 2048,
        .maxBlocksPerMultiProcessor = 32,
        .maxThreadsDim = {1024, 1024, 64},
        .maxGridSize = {2147483647, 65535, 65535},
        .regsPerBlock = 1 << 16,
        .regsPerMultiprocessor = 1 << 16,
        .sharedMemPerBlock = 48 << 10,
        .sharedMemPerBlockOptin = 163 << 10,
        .sharedMemPerMultiprocessor = 164 << 10,
        .l2CacheSize = 40 << 20,
        .unifiedAddressing = 1,
    };
    DRIVER(cuDeviceGetUuid_v2)((CUuuid *)&properties->uuid, device);
    return noted(DRIVER(cuDeviceTotalMem)(&properties->totalGlobalMem, device));
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device) {
    switch (attribute) {
    case cudaDevAttrMultiProcessorCount:
        *value = 108;
        break;
    case cudaDevAttrComputeCapabilityMajor:
        *value = 8;
        break;
    case cudaDevAttrMaxGridDimX:
        *value = 2147483647;
        break;
    case cudaDevAttrMaxSharedMemoryPerBlock:
        *value = 48 << 10;
        break;
    default:
        *value = attribute == cudaDevAttrMemoryPoolsSupported;
    }
    return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int *can, int device, int peer) {
    *can = 0;
    return cudaSuccess;
}

/* Memory */

cudaError_t cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
    return noted(DRIVER(cuMemGetInfo)(free_bytes, total_bytes));
}

cudaError_t cudaMalloc(void **result, size_t bytes) {
    *result = NULL;
    return bytes ? noted(DRIVER(cuMemAlloc)((CUdeviceptr *)result, bytes)) : cudaSuccess;
}

cudaError_t cudaMallocPitch(void **result, size_t *pitch, size_t width, size_t height) {
    return noted(DRIVER(cuMemAllocPitch)((CUdeviceptr *)result, pitch, width, height, 4));
}

cudaError_t cudaMalloc3D(struct cudaPitchedPtr *result, struct cudaExtent extent) {
    result->xsize = extent.width;
    result->ysize = extent.height;
    return cudaMallocPitch(&result->ptr, &result->pitch, extent.width,
                           extent.height * extent.depth);
}

cudaError_t cudaMallocManaged(void **result, size_t bytes, unsigned flags) {
    return noted(DRIVER(cuMemAllocManaged)((CUdeviceptr *)result, bytes, flags));
}

cudaError_t cudaFree(void *start) {
    return noted(DRIVER(cuMemFree)((CUdeviceptr)start));
}

cudaError_t cudaMallocAsync(void **result, size_t bytes, cudaStream_t stream) {
    return noted(DRIVER(cuMemAllocAsync)((CUdeviceptr *)result, bytes, stream));
}

cudaError_t cudaMallocFromPoolAsync(void **result, size_t bytes, cudaMemPool_t pool,
                                    cudaStream_t stream) {
    return noted(DRIVER(cuMemAllocFromPoolAsync)((CUdeviceptr *)result, bytes, pool, stream));
}

cudaError_t cudaFreeAsync(void *start, cudaStream_t stream) {
    return noted(DRIVER(cuMemFreeAsync)((CUdeviceptr)start, stream));
}

cudaError_t cudaDeviceGetDefaultMemPool(cudaMemPool_t *pool, int device) {
    return noted(DRIVER(cuDeviceGetDefaultMemPool)(pool, device));
}

cudaError_t cudaMemPoolGetAttribute(cudaMemPool_t pool, enum cudaMemPoolAttr attribute,
                                    void *value) {
    return noted(DRIVER(cuMemPoolGetAttribute)(pool, (CUmemPool_attribute)attribute, value));
}

cudaError_t cudaHostAlloc(void **result, size_t bytes, unsigned flags) {
    return noted(DRIVER(cuMemHostAlloc)(result, bytes, flags));
}

cudaError_t cudaMallocHost(void **result, size_t bytes) {
    return cudaHostAlloc(result, bytes, 0);
}

cudaError_t cudaFreeHost(void *start) {
    return noted(DRIVER(cuMemFreeHost)(start));
}

cudaError_t cudaHostRegister(void *start, size_t bytes, unsigned flags) {
    return noted(DRIVER(cuMemHostRegister)(start, bytes, flags));
}

cudaError_t cudaHostUnregister(void *start) {
    return noted(DRIVER(cuMemHostUnregister)(start));
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *found, const void *address) {
    __auto_type ask = DRIVER(cuPointerGetAttribute);
    *found = (struct cudaPointerAttributes){.type = cudaMemoryTypeUnregistered};
    if (ask(&found->type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, (CUdeviceptr)address) == CUDA_SUCCESS) {
        ask(&found->device, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, (CUdeviceptr)address);
        found->devicePointer = (void *)address;
    }
    return cudaSuccess;
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind) {
    if (kind == cudaMemcpyDeviceToHost)
        memset(to, 0, bytes);
    return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind,
                            cudaStream_t stream) {
    return cudaMemcpy(to, from, bytes, kind);
}
