/* counter FILE: keeps one more block in each round, for ever. FILE has the number of allocations
 * that have returned, and outlives a kill. */
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

int main(int argc, char **argv) {
    int file = open(argv[1], O_RDWR | O_CREAT, 0600);
    if (ftruncate(file, sizeof(long)))
        return 1;
    volatile long *done = mmap(NULL, sizeof(long), PROT_WRITE, MAP_SHARED, file, 0);
    if (write(1, "ready\n", 6) != 6)
        return 1;
    for (;;) {
        void *block = malloc(64);
        if (++*done % 1000)
            free(block);
        if (*done % 5000 == 0)
            usleep(100);
    }
}
