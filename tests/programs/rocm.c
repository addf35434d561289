// Tells libc10 what torch for ROCm would: a tensor on a "CUDA" device, and then an out-of-memory
// error. There is no CUDA runtime. No real ROCm was at hand to compare this with.
#include <dlfcn.h>
#include <stdlib.h>

struct device {
    signed char kind, index;
};

int main(void) {
    free(malloc(1));
    void (*report_usage)(void *, long, size_t, size_t, struct device) =
        dlsym(RTLD_DEFAULT, "_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE");
    void (*report_failure)(long, size_t, size_t, struct device) =
        dlsym(RTLD_DEFAULT, "_ZN3c1027reportOutOfMemoryToProfilerElmmNS_6DeviceE");
    struct device first_gpu = {1, 0};
    report_usage((void *)0x700000000000, 60L << 30, 60L << 30, 61L << 30, first_gpu);
    report_failure(8L << 30, 60L << 30, 61L << 30, first_gpu);
    return 1;
}
