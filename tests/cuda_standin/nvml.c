/* Stand-in libnvidia-ml.so.1: reads the books that the stand-in driver keeps.
 *
 * $STANDIN_NVML makes it misbehave as real ones do:
 *   absent     it cannot be initialised
 *   nonsense   more memory is used than there is
 *   container  pids are those of another namespace
 *   mps        the processes are clients of an MPS server, which have a list of their own
 *
 * The calls that cost a job something are noted in the file $STANDIN_NVML_LOG.
 */
#include "books.h"
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SUCCESS = 0, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7, DRIVER_NOT_LOADED = 9 };

/* A device's handle is its number plus one. */
typedef uintptr_t handle;

struct memory {
    unsigned version;
    unsigned long long total, reserved, free, used;
};

struct process {
    unsigned pid;
    unsigned long long used;
    unsigned gpu_instance, compute_instance;
};

static bool behaves(const char *how) {
    const char *behaviour = getenv("STANDIN_NVML");
    return behaviour && strcmp(behaviour, how) == 0;
}

static void note(const char *call) {
    const char *path = getenv("STANDIN_NVML_LOG");
    FILE *log = path ? fopen(path, "a") : NULL;
    if (log) {
        fprintf(log, "%s\n", call);
        fclose(log);
    }
}

int nvmlShutdown(void) {
    note("shutdown");
    return SUCCESS;
}

int nvmlInit_v2(void) {
    note("init");
    return behaves("absent") ? DRIVER_NOT_LOADED : SUCCESS;
}

int nvmlSystemGetDriverVersion(char *text, unsigned size) {
    snprintf(text, size, "0.0-stand-in");
    return SUCCESS;
}

int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = (unsigned)gpu_count();
    return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned gpu, handle *device) {
    *device = gpu + 1;
    return (int)gpu < gpu_count() ? SUCCESS : NOT_FOUND;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char *bus, handle *device) {
    return nvmlDeviceGetHandleByIndex_v2(0, device);
}

/* Every byte of a UUID is the handle, as in driver.c. */
int nvmlDeviceGetHandleByUUID(const char *uuid, handle *device) {
    unsigned byte;
    note("look-up");
    if (sscanf(uuid, "GPU-%2x", &byte) != 1)
        return NOT_FOUND;
    return nvmlDeviceGetHandleByIndex_v2(byte - 1, device);
}

int nvmlDeviceGetIndex(handle device, unsigned *gpu) {
    *gpu = (unsigned)device - 1;
    return SUCCESS;
}

int nvmlDeviceGetName(handle device, char *name, unsigned size) {
    snprintf(name, size, GPU_NAME);
    return SUCCESS;
}

int nvmlDeviceGetMemoryInfo_v2(handle device, struct memory *memory) {
    note("memory");
    memory->total = gpu_size();
    memory->reserved = 0;
    memory->used = behaves("nonsense") ? 3 * gpu_size() : books_used((int)device - 1);
    memory->free = memory->total - memory->used;
    return SUCCESS;
}

static int list_processes(handle device, bool is_meant, unsigned *count, struct process *list) {
    unsigned room = *count;
    *count = 0;
    for (int row = 0; row < MAX_PROCESSES; row++) {
        pid_t pid;
        size_t used = books_row(row, (int)device - 1, &pid);
        if (is_meant && used && (*count)++ < room)
            list[*count - 1] = (struct process){
                .pid = (unsigned)pid + (behaves("container") ? 5000000 : 0),
                .used = behaves("nonsense") ? UINT64_MAX : used,
            };
    }
    return *count > room ? INSUFFICIENT_SIZE : SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses_v3(handle device, unsigned *count, struct process *list) {
    note("list");
    return list_processes(device, !behaves("mps"), count, list);
}

int nvmlDeviceGetMPSComputeRunningProcesses_v3(handle device, unsigned *count,
                                               struct process *list) {
    return list_processes(device, behaves("mps"), count, list);
}

/* The first form, which torch asks only to word its out-of-memory error. */
int nvmlDeviceGetComputeRunningProcesses(handle device, unsigned *count) {
    *count = 0;
    return SUCCESS;
}
