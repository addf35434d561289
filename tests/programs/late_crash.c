// A thread that crashes soon after main has returned. A bare process is gone by then.
#include <pthread.h>
#include <stdio.h>
#include <unistd.h>

static void *crash(void *nowhere) {
    usleep(100000);
    return *(void **)nowhere;
}

int main(void) {
    pthread_t thread;
    puts("ready");
    fflush(stdout);
    getchar();
    pthread_create(&thread, NULL, crash, NULL);
    printf("done");
    return 7;
}
