/* Shared by the two halves of the stand-in driver. */
#pragma once

#include <stdbool.h>

/* The calling thread's device. Its context is created if it has none. */
int use_current_device(void);

/* The GPU behind a device number, through CUDA_VISIBLE_DEVICES; -1 if there is none. */
int gpu_of(int device);

/* False only if there was no room for one. */
bool has_context(int device);
