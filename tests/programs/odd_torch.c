// A libtorch whose tensors are laid out as no real one's are. `make` is its `torch.empty`.
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

void *alloc_cpu(size_t size) __asm__("_ZN3c109alloc_cpuEm");
void *alloc_cpu(size_t size) {
    return malloc(size);
}

void **empty(void **, const int64_t *, size_t, void *, uint64_t, char, short) __asm__(
    "_ZN2at6detail13empty_genericEN3c108ArrayRefIlEEPNS1_9AllocatorENS1_14DispatchKeySetENS1_"
    "10ScalarTypeESt8optionalINS1_12MemoryFormatEE");
void **empty(void **result, const int64_t *sizes, size_t rank, void *allocator, uint64_t keys,
             char dtype, short format) {
    alloc_cpu(4 * sizes[0] * sizes[1]);
    *result = memset(malloc(256), 0x40, 256);
    return result;
}

void make(void) {
    void *tensor;
    empty(&tensor, (int64_t[]){3, 5}, 2, NULL, 0, 6, 0);
}
