// A preload in front of the shim that passes CUDA's calls on, as torch_memory_saver does.
#include <dlfcn.h>
#include <stddef.h>

int cudaMalloc(void **result, size_t bytes) {
    int (*next)(void **, size_t) = dlsym(RTLD_NEXT, "cudaMalloc");
    return next(result, bytes);
}

int cudaFree(void *start) {
    int (*next)(void *) = dlsym(RTLD_NEXT, "cudaFree");
    return next(start);
}
