/* threads CASE COUNT: hard cases for the order of events. With a COUNT of 0, only libc allocates.
 */
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/time.h>
#include <unistd.h>

enum { CROWD = 300, BLOCKS_EACH = 100 };

static long count;
static pthread_barrier_t barrier;
static _Atomic(void *) baton;

/* The two threads pass blocks through one word, so an address changes hands within nanoseconds. */
static void *relay(void *unused) {
    for (long i = 0; i < count; i++)
        free(atomic_exchange(&baton, realloc(malloc(2000), 4000)));
    return NULL;
}

static void *keep_one(void *wait) {
    for (int i = 1; i < (count ? BLOCKS_EACH : 0); i++)
        free(malloc(10));
    if (wait)
        pthread_barrier_wait(&barrier);
    return count ? malloc(1000) : NULL;
}

static void run(int threads, void *(*work)(void *), void *argument) {
    pthread_t all[CROWD];
    for (int i = 0; i < threads; i++)
        pthread_create(&all[i], NULL, work, argument);
    for (int i = 0; i < threads; i++)
        pthread_join(all[i], NULL);
}

static atomic_long interruptions;

/* The size is one that the loop below never asks for, so the two use different bins of malloc's
 * per-thread cache and the allocator itself comes to no harm. */
static void interrupt(int signal) {
    free(malloc(900));
    interruptions++;
}

int main(int argc, char **argv) {
    count = atol(argv[2]);
    if (strcmp(argv[1], "relay") == 0) {
        run(2, relay, NULL);
        free(baton);
    } else if (strcmp(argv[1], "crowd") == 0) {
        pthread_barrier_init(&barrier, NULL, CROWD);
        run(CROWD, keep_one, &barrier);
        for (int i = 0; i < 2000; i++)
            run(1, keep_one, NULL);
    } else {
        interrupt(0);
        free(malloc(10));
        signal(SIGALRM, interrupt);
        setitimer(ITIMER_REAL, &(struct itimerval){{0, 100}, {0, 100}}, NULL);
        for (long i = 0; i < count; i++)
            free(malloc(10));
        signal(SIGALRM, SIG_IGN);
        long pairs = count + 1 + interruptions;
        return write(1, &pairs, sizeof pairs) != sizeof pairs;
    }
    return 0;
}
