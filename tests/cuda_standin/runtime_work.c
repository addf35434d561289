/* Stand-in libcudart: streams, events, graphs and kernels, none of which does any work.
 *
 * These are declared loosely and without NVIDIA's API header, since their later parameters differ
 * between CUDA versions.
 */
#include <driver_types.h>
#include <stdatomic.h>
#include <stdint.h>

static cudaError_t new_handle(void **result) {
    static atomic_uintptr_t latest = 0x1000;
    *result = (void *)(latest += 0x10);
    return cudaSuccess;
}

#define MAKES_A_HANDLE(name)                                                                       \
    cudaError_t name(void **result) {                                                              \
        return new_handle(result);                                                                 \
    }

MAKES_A_HANDLE(cudaStreamCreate)
MAKES_A_HANDLE(cudaStreamCreateWithFlags)
MAKES_A_HANDLE(cudaStreamCreateWithPriority)
MAKES_A_HANDLE(cudaEventCreateWithFlags)
MAKES_A_HANDLE(cudaGraphInstantiate)
MAKES_A_HANDLE(cudaGraphInstantiateWithFlags)

cudaError_t cudaDeviceGetStreamPriorityRange(int *lowest, int *highest) {
    *lowest = 0;
    *highest = -5;
    return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float *milliseconds) {
    *milliseconds = 1;
    return cudaSuccess;
}

/* One stream at a time can be captured into a graph. */
static void *captured_stream;
static unsigned long long capture_id;

cudaError_t cudaStreamBeginCapture(void *stream) {
    captured_stream = stream;
    capture_id++;
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(void *stream, void **graph) {
    captured_stream = 0;
    return new_handle(graph);
}

cudaError_t cudaStreamIsCapturing(void *stream, enum cudaStreamCaptureStatus *status) {
    int is_captured = stream && stream == captured_stream;
    *status = is_captured ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
    return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(void *stream, enum cudaStreamCaptureStatus *status,
                                     unsigned long long *id) {
    if (id)
        *id = capture_id;
    return cudaStreamIsCapturing(stream, status);
}

__typeof__(cudaStreamGetCaptureInfo) cudaStreamGetCaptureInfo_v2
    __attribute__((alias("cudaStreamGetCaptureInfo")));

void **__cudaRegisterFatBinary(void) {
    static void *module;
    return &module;
}

/* Field by field, since the caller's structure may be shorter than ours. */
cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes) {
    attributes->sharedSizeBytes = 0;
    attributes->maxThreadsPerBlock = 1024;
    attributes->numRegs = 32;
    attributes->ptxVersion = attributes->binaryVersion = 80;
    return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks) {
    *blocks = 2;
    return cudaSuccess;
}

__typeof__(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags)
    cudaOccupancyMaxActiveBlocksPerMultiprocessor
    __attribute__((alias("cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags")));
