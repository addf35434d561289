// Loads Python only after it has started, as PyInstaller and the bridges from Julia and R do.
#include <dlfcn.h>
#include <stdlib.h>

int main(int count, char **arguments) {
    free(malloc(1));
    void *python = dlopen(arguments[1], RTLD_NOW | RTLD_GLOBAL);
    int (*run)(int, char **) = dlsym(python, "Py_BytesMain");
    return run(count - 2, arguments + 2);
}
