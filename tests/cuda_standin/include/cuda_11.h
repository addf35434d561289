/* What CUDA 12 added to the look-up of functions, for building against the headers of CUDA 11. */
#pragma once

#include <cuda.h>

#if CUDA_VERSION < 12000
typedef enum { CU_GET_PROC_ADDRESS_SUCCESS } CUdriverProcAddressQueryResult;
enum cudaDriverEntryPointQueryResult { cudaDriverEntryPointSuccess };
CUresult cuGetProcAddress_v2(const char *name, void **function, int version, cuuint64_t flags,
                             CUdriverProcAddressQueryResult *status);
#endif
