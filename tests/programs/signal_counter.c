// Prints its pid, and then each signal that it gets with its count so far. A line of input ends it.
#include <signal.h>
#include <stdio.h>
#include <unistd.h>

static volatile sig_atomic_t counts[NSIG];

static void count(int signal) {
    counts[signal]++;
    dprintf(STDOUT_FILENO, "%d %d\n", signal, counts[signal]);
}

int main(void) {
    for (int signal = 1; signal < NSIG; signal++)
        sigaction(signal, &(struct sigaction){.sa_handler = count, .sa_flags = SA_RESTART}, NULL);
    dprintf(STDOUT_FILENO, "%d\n", getpid());
    getchar();
    return 0;
}
