#include "books.h"

#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

struct row {
    _Atomic pid_t pid;
    _Atomic size_t used[MAX_GPUS];
};

static struct row *rows;

size_t setting(const char *name, size_t otherwise) {
    const char *value = getenv(name);
    return value ? strtoull(value, NULL, 10) : otherwise;
}

int gpu_count(void) {
    return (int)setting("STANDIN_GPUS", 2);
}

size_t gpu_size(void) {
    return setting("STANDIN_MIB", 1024) * MIB;
}

static void open_books(void) {
    static struct row private_rows[MAX_PROCESSES];
    const char *path = getenv("STANDIN_BOOKS");
    if (!path) {
        rows = private_rows;
        return;
    }
    int file = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (file < 0 || ftruncate(file, sizeof private_rows) != 0)
        abort();
    rows = mmap(NULL, sizeof private_rows, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
}

static struct row *books(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, open_books);
    return rows;
}

static struct row *own_row(void) {
    for (int index = 0; index < MAX_PROCESSES; index++) {
        pid_t found = 0;
        if (atomic_compare_exchange_strong(&books()[index].pid, &found, getpid()) ||
            found == getpid())
            return &books()[index];
    }
    abort();
}

size_t books_row(int row, int gpu, pid_t *pid) {
    *pid = books()[row].pid;
    /* A process gives everything back when it ends. */
    return *pid && kill(*pid, 0) == 0 ? books()[row].used[gpu] : 0;
}

size_t books_used(int gpu) {
    size_t used = 0;
    pid_t pid;
    for (int row = 0; row < MAX_PROCESSES; row++)
        used += books_row(row, gpu, &pid);
    return used;
}

bool books_take(int gpu, size_t bytes) {
    if (bytes > gpu_size() - books_used(gpu))
        return false;
    own_row()->used[gpu] += bytes;
    return true;
}

void books_give_back(int gpu, size_t bytes) {
    own_row()->used[gpu] -= bytes;
}
