/* Stand-in libcuda.so.1: devices, contexts and the look-up of functions.
 *
 * A context takes $STANDIN_CONTEXT_MIB of its GPU, as a real one does, and fails without room.
 */
#include "driver.h"

#include "books.h"
#include "cuda_11.h"
#include <dlfcn.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* A context is the address of its device's entry. */
static atomic_bool contexts[MAX_GPUS];
static _Thread_local int current_device;

/* For tests: nothing but the job itself may create a context. */
int standin_context_count(void) {
    int count = 0;
    for (int device = 0; device < MAX_GPUS; device++)
        count += contexts[device];
    return count;
}

int gpu_of(int device) {
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    for (int skipped = 0; visible && skipped < device; skipped++) {
        visible = strchr(visible, ',');
        if (!visible++)
            return -1;
    }
    int gpu = !visible ? device : *visible ? atoi(visible) : -1;
    return device >= 0 && gpu < gpu_count() ? gpu : -1;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    if (gpu_of(device) < 0)
        return CUDA_ERROR_INVALID_DEVICE;
    if (!atomic_exchange(&contexts[device], true) &&
        !books_take(gpu_of(device), setting("STANDIN_CONTEXT_MIB", 0) * MIB)) {
        contexts[device] = false;
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    *context = (CUcontext)&contexts[device];
    return CUDA_SUCCESS;
}

int use_current_device(void) {
    CUcontext context;
    cuDevicePrimaryCtxRetain(&context, current_device);
    return current_device;
}

bool has_context(int device) {
    return contexts[device];
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
    *flags = 0;
    *active = contexts[device];
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
    current_device = context ? (int)((atomic_bool *)context - contexts) : 0;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
    *context = (CUcontext)&contexts[current_device];
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device) {
    *device = current_device;
    return CUDA_SUCCESS;
}

CUresult cuInit(unsigned flags) {
    return gpu_of(0) < 0 ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *version) {
    *version = CUDA_VERSION;
    return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char **text) {
    *text = error == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory" : "stand-in error";
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count) {
    for (*count = 0; gpu_of(*count) >= 0;)
        ++*count;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    *device = ordinal;
    return gpu_of(ordinal) < 0 ? CUDA_ERROR_INVALID_DEVICE : CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int size, CUdevice device) {
    snprintf(name, size, GPU_NAME);
    return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem(size_t *bytes, CUdevice device) {
    *bytes = gpu_size();
    return CUDA_SUCCESS;
}

/* Sixteen times the GPU's number plus one, as in nvml.c. */
CUresult cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice device) {
    memset(uuid->bytes, gpu_of(device) + 1, sizeof uuid->bytes);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    *value = attribute == CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED ||
             attribute == CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED;
    return CUDA_SUCCESS;
}

/* A real runtime that has been loaded beside the stand-in gives up at this. */
CUresult cuGetExportTable(const void **table, const CUuuid *id) {
    return CUDA_ERROR_NOT_SUPPORTED;
}

static CUresult do_nothing(void) {
    return CUDA_SUCCESS;
}

/* Through libc's own dlsym. With a preloaded one, a shim that ignored cuGetProcAddress would be
 * handed its hooks all the same, and pass the tests. */
static void *exported(const char *name, const char *suffix) {
    void *(*libc_dlsym)(void *, const char *) =
        dlvsym(dlopen("libdl.so.2", RTLD_LAZY), "dlsym", "GLIBC_2.2.5");
    char full_name[128];
    snprintf(full_name, sizeof full_name, "%s%s", name, suffix);
    return libc_dlsym(dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD), full_name);
}

CUresult cuGetProcAddress_v2(const char *name, void **function, int version, cuuint64_t flags,
                             CUdriverProcAddressQueryResult *status) {
    bool wants_first_form = version < 12000 && strcmp(name, "cuGetProcAddress") == 0;
    *function = wants_first_form ? NULL : exported(name, "_v2");
    if (!*function)
        *function = exported(name, "");
    if (!*function)
        *function = do_nothing;
    if (status)
        *status = CU_GET_PROC_ADDRESS_SUCCESS;
    return CUDA_SUCCESS;
}

#undef cuGetProcAddress
CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t flags) {
    return cuGetProcAddress_v2(name, function, version, flags, NULL);
}
