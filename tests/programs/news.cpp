// Every form of new and delete. As a program, news ROUNDS; as a library, call `rounds`.
// Each round makes 12 blocks and keeps 4, of 1 + 10 + 64 + 1280 bytes.
#include <cstdint>
#include <cstdlib>
#include <new>

struct alignas(64) Aligned {
    char bytes[64];
};

static void *volatile kept;

extern "C" int rounds(int count) {
    for (int round = 0; round < count; round++) {
        kept = new char;
        kept = new (std::nothrow) char[10];
        kept = new (std::nothrow) Aligned;
        kept = new Aligned[20];
        if (reinterpret_cast<std::uintptr_t>(kept) % 64)
            return 1;
        delete new int;
        delete[] new int[3];
        delete new Aligned;
        delete[] new (std::nothrow) Aligned[2];
        operator delete(operator new(5, std::nothrow), std::nothrow);
        operator delete(operator new(5));
        operator delete[](operator new[](5), 5);
        operator delete(operator new(0, std::align_val_t(128)), std::align_val_t(128));
    }
    return 0;
}

// Returns 0 if running out of memory ends as the standard says.
extern "C" int exhaust() {
    static volatile std::size_t too_much = SIZE_MAX / 4;
    static int handled;
    if (operator new(too_much, std::nothrow))
        return 1;
    std::set_new_handler([] {
        handled++;
        std::set_new_handler(nullptr);
    });
    try {
        kept = operator new(too_much);
    } catch (const std::bad_alloc &) {
        return handled == 1 ? 0 : 2;
    }
    return 3;
}

int main(int, char **argv) {
    return rounds(std::atoi(argv[1])) || exhaust();
}
