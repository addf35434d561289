/* dlsym takes its scope from its caller. Each function of this library returns 1 if that holds. */
#include <dlfcn.h>
#include <stdlib.h>

int own_function(void) {
    return 0;
}

/* As a preload, this library comes between the shim and libc. */
int rand(void) {
    return 4;
}

int finds_its_own_function(void) {
    return dlsym(RTLD_DEFAULT, "own_function") == own_function;
}

int finds_the_next_rand(void) {
    return dlsym(RTLD_NEXT, "rand") == dlsym(dlopen("libc.so.6", RTLD_LAZY), "rand");
}

int keeps_its_error(void) {
    return !dlsym(dlopen("libc.so.6", RTLD_LAZY), "cuMemCreate") && dlerror() && !dlerror();
}
