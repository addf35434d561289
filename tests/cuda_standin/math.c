/* What torch needs answered by cuBLAS, cuBLASLt and cuDNN. Each of the three gets all of this.
 *
 * Every problem has exactly one algorithm, and it needs no workspace. There are two exceptions:
 *   $STANDIN_WORKSPACE_MIB  what the first plan of cuDNN needs
 *   $STANDIN_CUBLAS_MIB     what a handle of cuBLAS takes of GPU 0, through a runtime of its own
 */
#include "books.h"
#include <stdint.h>
#include <string.h>

static char anything[64];

static int new_handle(void **result) {
    *result = anything;
    return 0;
}

int cublasCreate_v2(void **handle) {
    enum { ALLOC_FAILED = 3 };
    return books_take(0, setting("STANDIN_CUBLAS_MIB", 0) * MIB) ? new_handle(handle)
                                                                 : ALLOC_FAILED;
}

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c,
                                   void *d, void *preference, int wanted, void *results,
                                   int *found) {
    enum { RESULT_BYTES = 96 };
    memset(results, 0, RESULT_BYTES);
    *found = 1;
    return 0;
}

int cudnnCreate(void **handle) {
    return new_handle(handle);
}

size_t cudnnGetVersion(void) {
    return 99900;
}

int cudnnGetProperty(int property, int *value) {
    enum { MAJOR_VERSION = 0 };
    *value = property == MAJOR_VERSION ? 9 : 99;
    return 0;
}

int cudnnBackendCreateDescriptor(int type, void **descriptor) {
    return new_handle(descriptor);
}

int cudnnBackendGetAttribute(void *descriptor, int attribute, int type, int64_t room,
                             int64_t *count, void *elements) {
    enum { HEURISTIC_RESULTS = 202, PLAN_WORKSPACE_SIZE = 402, INT64 = 3 };
    static int plans;
    if (count)
        *count = attribute == HEURISTIC_RESULTS || type == INT64;
    if (type == INT64 && room > 0 && elements)
        *(int64_t *)elements = attribute == PLAN_WORKSPACE_SIZE && !plans++
                                   ? setting("STANDIN_WORKSPACE_MIB", 0) * MIB
                                   : 0;
    return 0;
}

int cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(void *handle, int mode, int operations,
                                                             void *x, void *z, void *y, void *scale,
                                                             void *activation, size_t *bytes) {
    *bytes = 0;
    return 0;
}

int cudnnGetBatchNormalizationBackwardExWorkspaceSize(void *handle, int mode, int operations,
                                                      void *x, void *y, void *dy, void *dz,
                                                      void *dx, void *scale, void *activation,
                                                      size_t *bytes) {
    *bytes = 0;
    return 0;
}

int cudnnGetBatchNormalizationTrainingExReserveSpaceSize(void *handle, int mode, int operations,
                                                         void *activation, void *x, size_t *bytes) {
    *bytes = 0;
    return 0;
}
