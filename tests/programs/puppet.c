/* Allocates as it is told on standard input, and answers each line with "done".
 *
 *   keep BYTES    allocates a block
 *   drop          frees the latest block that is kept
 *   churn COUNT   allocates and frees that many blocks of 64 bytes
 *   exit CODE
 *
 * It uses no stdio, so these are all the allocations that there are.
 */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int read_line(char *line, int size) {
    int length = 0;
    while (length < size - 1 && read(0, &line[length], 1) == 1 && line[length] != '\n')
        length++;
    line[length] = 0;
    return length;
}

int main(void) {
    void *kept[100];
    int count = 0;
    char line[100];
    while (read_line(line, sizeof line)) {
        long number = atol(line + strcspn(line, " "));
        if (line[0] == 'k')
            kept[count++] = malloc(number);
        else if (line[0] == 'd')
            free(kept[--count]);
        else if (line[0] == 'c')
            while (number--)
                free(malloc(64));
        else
            return (int)number;
        if (write(1, "done\n", 5) != 5)
            return 1;
    }
    return 0;
}
