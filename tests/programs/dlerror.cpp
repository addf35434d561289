// Uses each hook for the first time between a failed dlopen and the dlerror that explains it.
#include <cstdio>
#include <cstdlib>
#include <dlfcn.h>
#include <malloc.h>
#include <new>
#include <string>
#include <sys/mman.h>
#include <sys/wait.h>

int main() {
    if (dlopen("libabsent.so", RTLD_NOW))
        return 1;
    std::string message = "could not load the plug-in: ";
    delete[] new (std::nothrow) char[100];
    delete new (std::align_val_t{64}) char;
    free(realloc(memalign(64, 100), 1 << 20));
    munmap(mmap(nullptr, 1 << 20, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 1 << 20);
    waitpid(-1, nullptr, WNOHANG);
    atexit([] {});
    message += dlerror();
    puts(message.c_str());
}
