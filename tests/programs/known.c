/* known BLOCKS: allocations whose totals follow from BLOCKS alone.
 *
 * Each of 4 threads makes BLOCKS blocks of 100 bytes and grows them to 300. Once all have, each
 * frees every second block of its neighbour's. Then come a fork child, and a child that execs.
 */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { THREADS = 4, MAX_BLOCKS = 100000 };

static void *blocks[THREADS][MAX_BLOCKS];
static long count;
static pthread_barrier_t barrier;

static void *work(void *argument) {
    long thread = (long)argument;
    pthread_barrier_wait(&barrier);
    for (long i = 0; i < count; i++)
        blocks[thread][i] = realloc(malloc(100), 300);
    pthread_barrier_wait(&barrier);
    for (long i = 0; i < count; i += 2)
        free(blocks[(thread + 1) % THREADS][i]);
    return NULL;
}

static void keep(size_t bytes) {
    blocks[0][0] = malloc(bytes);
}

int main(int argc, char **argv) {
    if (strcmp(argv[1], "after-exec") == 0) {
        free(malloc(7000));
        keep(70);
        return 7;
    }
    count = atol(argv[1]);
    pthread_t threads[THREADS];
    pthread_barrier_init(&barrier, NULL, THREADS);
    for (long i = 0; i < THREADS; i++)
        pthread_create(&threads[i], NULL, work, (void *)i);
    for (int i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);

    if (fork() == 0) {
        free(blocks[0][1]); /* its parent's, so it is in the child's books neither way */
        free(malloc(5000));
        keep(50);
        _exit(5);
    }
    wait(NULL);
    if (fork() == 0) {
        keep(9000); /* gone with the exec */
        execl(argv[0], argv[0], "after-exec", NULL);
    }
    wait(NULL);
    return 0;
}
