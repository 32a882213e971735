/* Kernels and cuBLAS. A launch is checked against the card's limits and counted. */
#include "null_gpu.h"

static int launch(dim3 grid, dim3 block, size_t shared_bytes) {
    null_gpu_counts.launches++;
    size_t threads = (size_t)block.x * block.y * block.z;
    bool grid_fits = grid.x && grid.y && grid.z && grid.x <= INT32_MAX && grid.y <= UINT16_MAX && grid.z <= UINT16_MAX;
    if (grid_fits && threads && threads <= 1024 && shared_bytes <= SHARED_MEMORY_LIMIT) return 0;
    return REFUSE(cudaErrorInvalidValue, "no card launches %u x %u x %u blocks of %zu threads with %zu shared bytes",
                  grid.x, grid.y, grid.z, threads, shared_bytes);
}

int cudaLaunchKernel(void *kernel, dim3 grid, dim3 block, void **arguments, size_t shared_bytes) {
    return remembered(launch(grid, block, shared_bytes));
}
SAME_AS(__cudaLaunchKernel, cudaLaunchKernel)
SAME_AS(cudaLaunchCooperativeKernel, cudaLaunchKernel)

int cudaLaunchKernelExC(const cudaLaunchConfig_t *config) {
    return remembered(launch(config->gridDim, config->blockDim, config->dynamicSmemBytes));
}

int cuLaunchKernel(void *kernel, unsigned x, unsigned y, unsigned z, unsigned block_x, unsigned block_y,
                   unsigned block_z, unsigned shared_bytes) {
    return launch((dim3){x, y, z}, (dim3){block_x, block_y, block_z}, shared_bytes);
}
SAME_AS(cuLaunchCooperativeKernel, cuLaunchKernel)

int cuLaunchKernelEx(const struct { dim3 grid, block; unsigned shared_bytes; } *config) {
    return launch(config->grid, config->block, config->shared_bytes);
}

/* What nvcc makes of <<<...>>> */
static __thread cudaLaunchConfig_t pushed;

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream) {
    pushed = (cudaLaunchConfig_t){grid, block, shared_bytes, stream};
    return 0;
}

int __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared_bytes, cudaStream_t *stream) {
    *grid = pushed.gridDim;
    *block = pushed.blockDim;
    *shared_bytes = pushed.dynamicSmemBytes;
    *stream = pushed.stream;
    return 0;
}

int cudaFuncGetAttributes(struct cudaFuncAttributes *out) {
    out->sharedSizeBytes = out->constSizeBytes = out->localSizeBytes = 0;
    out->maxThreadsPerBlock = 1024;
    out->numRegs = 32;
    out->ptxVersion = out->binaryVersion = card()->capability;
    return 0;
}

int cuFuncGetAttribute(int *value, int attribute) {
    enum { MAX_THREADS_PER_BLOCK = 0, NUM_REGS = 4 };
    *value = attribute == MAX_THREADS_PER_BLOCK ? 1024 : attribute == NUM_REGS ? 32 : 0;
    return 0;
}

GIVES(cudaOccupancyMaxActiveBlocksPerMultiprocessor, 2)
GIVES(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, 2)
GIVES(cuOccupancyMaxActiveBlocksPerMultiprocessor, 2)
GIVES(cuOccupancyMaxActiveClusters, 8)
GIVES_HANDLE(__cudaGetKernel)
GIVES_HANDLE(cudaLibraryLoadData)
GIVES_HANDLE(cudaLibraryGetKernel)
GIVES_HANDLE(cuModuleLoad)
GIVES_HANDLE(cuModuleLoadData)
GIVES_HANDLE(cuModuleLoadDataEx)
GIVES_HANDLE(cuModuleGetFunction)
SUCCEEDS(cudaFuncSetAttribute)
SUCCEEDS(cudaKernelSetAttributeForDevice)
SUCCEEDS(cuModuleUnload)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuFuncSetCacheConfig)
SUCCEEDS(cuTensorMapEncodeTiled)
SUCCEEDS(cuTensorMapEncodeIm2col)
SUCCEEDS(cuLinkCreate_v2)
SUCCEEDS(cuLinkAddData_v2)
SUCCEEDS(cuLinkComplete)

/* cuBLAS. cuBLASLt's descriptors need no card, and stay the real ones. */

static int product(void) {
    null_gpu_counts.products++;
    return 0;
}
SAME_AS(cublasGemmEx, product)
SAME_AS(cublasGemmStridedBatchedEx, product)
SAME_AS(cublasSgemmEx, product)
SAME_AS(cublasSgemm_v2, product)
SAME_AS(cublasDgemm_v2, product)
SAME_AS(cublasSgemmStridedBatched, product)
SAME_AS(cublasDgemmStridedBatched, product)
SAME_AS(cublasSgemv_v2, product)
SAME_AS(cublasDgemv_v2, product)
SAME_AS(cublasSdot_v2, product)
SAME_AS(cublasDdot_v2, product)
SAME_AS(cublasDotEx, product)
SAME_AS(cublasStrsm_v2, product)
SAME_AS(cublasStrsmBatched, product)
SAME_AS(cublasLtMatmul, product)

int cublasGetMathMode(void *handle, int *mode) {
    *mode = 0;
    return 0;
}
SAME_AS(cublasGetPointerMode_v2, cublasGetMathMode)

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c, void *d, void *preference,
                                   int wanted, void *results, int *found) {
    *found = 1;
    return 0;
}

GIVES_HANDLE(cublasCreate_v2)
SUCCEEDS(cublasDestroy_v2)
SUCCEEDS(cublasSetStream_v2)
SUCCEEDS(cublasSetWorkspace_v2)
SUCCEEDS(cublasSetMathMode)
SUCCEEDS(cublasSetPointerMode_v2)
SUCCEEDS(cublasSetSmCountTarget)
