// A library whose new never calls malloc, like jemalloc's and tcmalloc's. It never reuses memory,
// and it crashes if it is asked to delete a block that it did not make.
#include <cstdlib>
#include <new>

alignas(64) static char arena[1 << 20];
static std::size_t used;

void *operator new(std::size_t bytes) {
    if (bytes > sizeof arena - used - 64) {
        if (std::new_handler handler = std::get_new_handler())
            handler();
        throw std::bad_alloc();
    }
    void *block = arena + used;
    used += (bytes / 64 + 1) * 64;
    return block;
}

void operator delete(void *block) noexcept {
    if (block && (block < arena || block >= arena + sizeof arena))
        std::abort();
}
