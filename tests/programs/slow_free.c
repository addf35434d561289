// A preload behind the shim, in which the main thread takes its time to free a block of about a
// tensor's size. Meanwhile the block is spoilt but for its first word, so it still looks like a
// tensor, and its owner has not yet cleared its pointer.
#include <malloc.h>
#include <string.h>
#include <unistd.h>

void __libc_free(void *block);
static int is_slow;

void start_resting(void) {
    is_slow = 1;
}

void free(void *block) {
    size_t bytes = is_slow ? malloc_usable_size(block) : 0;
    if (bytes > 150 && bytes < 250 && gettid() == getpid()) {
        memset((void **)block + 1, 0xa5, bytes - sizeof(void *));
        usleep(100);
    }
    __libc_free(block);
}
