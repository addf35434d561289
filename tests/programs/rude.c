/* rude CASE: what jobs do to themselves that a preload has to bear. Each process that a case
 * starts or becomes keeps one block of 1,234 bytes. */
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#define EXPECT(promise)                                                                            \
    if (!(promise))                                                                                \
    _exit(__LINE__)

static void churn(long count) {
    while (count--)
        free(malloc(64));
}

static void reap(pid_t child) {
    int status;
    EXPECT(waitpid(child, &status, 0) == child && status == 0);
}

/* Its own files then get the numbers that any descriptor of ours would have had. */
static void reuse_descriptors(void) {
    int files[20];
    churn(1000);
    for (int file = 0; file < 4096; file++)
        close(file);
    for (int i = 0; i < 20; i++) {
        char name[16];
        snprintf(name, sizeof name, "own%d", i);
        EXPECT(write(files[i] = open(name, O_RDWR | O_CREAT, 0600), "mine", 4) == 4);
    }
    churn(3000000);
    for (int i = 0; i < 20; i++)
        EXPECT(lseek(files[i], 0, SEEK_END) == 4);
}

static void fork_in_handler(int signal) {
    pid_t child = syscall(SYS_fork);
    if (child == 0)
        _exit(0);
    reap(child);
}

static void *look_up_for_ever(void *unused) {
    while (dlsym(RTLD_DEFAULT, "malloc"))
        continue;
    return NULL;
}

/* Each child needs the loader's lock, which the other thread must not have had at the fork. */
static void fork_beside_look_ups(void) {
    pthread_t thread;
    pthread_create(&thread, NULL, look_up_for_ever, NULL);
    for (int i = 0; i < 200; i++) {
        pid_t child = fork();
        if (child == 0) {
            alarm(10);
            _exit(!dlopen("libm.so.6", RTLD_NOW));
        }
        reap(child);
    }
}

int main(int argc, char **argv) {
    pid_t child;
    if (strcmp(argv[1], "descriptors") == 0) {
        reuse_descriptors();
    } else if (strcmp(argv[1], "vfork") == 0) {
        if ((child = vfork()) == 0)
            _exit(execl("/no/such/program", "x", NULL) != -1);
        reap(child);
        if ((child = vfork()) == 0)
            _exit(execl(argv[0], argv[0], "nothing", NULL));
        reap(child);
    } else if (strcmp(argv[1], "raw-fork") == 0) {
        churn(1000);
        if ((child = syscall(SYS_fork)))
            reap(child);
    } else if (strcmp(argv[1], "fork-in-handler") == 0) {
        signal(SIGALRM, fork_in_handler);
        setitimer(ITIMER_REAL, &(struct itimerval){{0, 3000}, {0, 3000}}, NULL);
        churn(3000000);
        signal(SIGALRM, SIG_IGN);
    } else if (strcmp(argv[1], "wait-for-all") == 0) {
        EXPECT(wait(NULL) == -1);
    } else if (strcmp(argv[1], "fork-beside-look-ups") == 0) {
        fork_beside_look_ups();
    } else if (strcmp(argv[1], "reallocarray") == 0) {
        for (int i = 1; i < 1000; i++)
            free(reallocarray(malloc(i), 2, i));
    } else if (strcmp(argv[1], "dlsym") == 0) {
        EXPECT(dlerror() == NULL);
        _exit(!((void *(*)(size_t))dlsym(RTLD_DEFAULT, "malloc"))(1234));
    }
    _exit(!malloc(1234));
}
