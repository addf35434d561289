// Something happens soon after main has returned 7, when a bare process is long gone.
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/time.h>
#include <unistd.h>

enum { DELAY_US = 200000 };
static const char *event;

static ssize_t crash(void *nowhere, const char *bytes, size_t count) {
    return *(volatile char *)nowhere;
}

static void *act_late(void *log) {
    usleep(DELAY_US);
    if (!strcmp(event, "crash"))
        crash(NULL, NULL, 0);
    // This one crashes while it holds the lock of stdio's list of streams.
    if (!strcmp(event, "crash-in-flush") && fputs("x", log) >= 0)
        fflush(NULL);
    if (!strcmp(event, "watchdog"))
        _exit(1);
    if (!strcmp(event, "print"))
        dprintf(STDOUT_FILENO, "late");
    return NULL;
}

int main(int count, char **arguments) {
    event = arguments[1];
    puts("ready");
    fflush(stdout);
    getchar();

    pthread_t thread;
    pthread_create(&thread, NULL, act_late,
                   fopencookie(NULL, "w", (cookie_io_functions_t){.write = crash}));
    if (!strcmp(event, "alarm"))
        setitimer(ITIMER_REAL, &(struct itimerval){.it_value.tv_usec = DELAY_US}, NULL);
    printf("done");
    return 7;
}
