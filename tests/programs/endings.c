// Ends in the way that its argument names. None of them passes through exit() in the first process.
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

static void *kept;

int main(int count, char **arguments) {
    const char *way = arguments[1];
    kept = malloc(1 << 20);
    if (!strcmp(way, "system-call"))
        syscall(SYS_exit_group, 0);
    if (!strcmp(way, "quick-exit"))
        quick_exit(0);
    if (!strcmp(way, "daemon"))
        return daemon(1, 0);
    if (!strcmp(way, "exec-without-environment"))
        execle("/bin/true", "true", NULL, (char *[]){NULL});
    if (!strcmp(way, "exec-of-static-program"))
        execl("/sbin/ldconfig", "ldconfig", "--version", NULL);
    if (!strcmp(way, "signal"))
        raise(atoi(arguments[2]));
    return 99;
}
