// Leaks from one function, in blocks of the size given, beside work that leaks nothing.
// As a library, it lets Python do the same.
#include <stdlib.h>
#include <unistd.h>

void *decode_frame(size_t size) {
    return malloc(size); // LEAKS
}

static void tidy_work(size_t size) {
    free(malloc(size));
}

int main(int count, char **words) {
    size_t size = atol(words[1]);
    for (int round = 0; round < 200; round++) {
        for (size_t bytes = 0; bytes < 100000; bytes += size) {
            decode_frame(size);
            tidy_work(size);
        }
        usleep(1000);
    }
}
