/* How much of each GPU every process has taken. The driver writes it and NVML reads it.
 *
 * The books are the file $STANDIN_BOOKS, so that several processes can share the GPUs. Without
 * that variable each process is alone. GPUs are numbered here as NVML numbers them.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <sys/types.h>

enum { MAX_GPUS = 8, MAX_PROCESSES = 64 };

#define MIB ((size_t)1 << 20)
#define GPU_NAME "Stand-in GPU"

/* The number in an environment variable. */
size_t setting(const char *name, size_t otherwise);

int gpu_count(void);   /* $STANDIN_GPUS, or 2 */
size_t gpu_size(void); /* $STANDIN_MIB, or 1024 */

/* False if the GPU does not have that much free. */
bool books_take(int gpu, size_t bytes);
void books_give_back(int gpu, size_t bytes);

size_t books_used(int gpu);

/* What the process in one of the MAX_PROCESSES rows has of a GPU; 0 for an empty row. */
size_t books_row(int row, int gpu, pid_t *pid);
