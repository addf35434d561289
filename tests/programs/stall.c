// Stalls a thread again and again, wherever it happens to be, as a crowded machine would.
#include <signal.h>
#include <time.h>
#include <unistd.h>

enum { RUN_NS = 100000, STALL_NS = 100000 };
static timer_t timer;

static void let_run(void) {
    timer_settime(timer, 0, &(struct itimerspec){.it_value.tv_nsec = RUN_NS}, NULL);
}

static void stall(int signal) {
    nanosleep(&(struct timespec){.tv_nsec = STALL_NS}, NULL);
    let_run();
}

void stall_this_thread(void) {
    sigaction(SIGRTMIN, &(struct sigaction){.sa_handler = stall, .sa_flags = SA_RESTART}, NULL);
    struct sigevent event = {.sigev_notify = SIGEV_THREAD_ID, .sigev_signo = SIGRTMIN};
    event._sigev_un._tid = gettid();
    timer_create(CLOCK_MONOTONIC, &event, &timer);
    let_run();
}
