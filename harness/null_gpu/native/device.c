/* The cards, and what the runtime and the driver say about them. */
#include "null_gpu.h"
#include <dlfcn.h>

static const struct card CARDS[] = {
    {"NVIDIA H100 80GB HBM3", 90, 132, 81079UL << 20},
    {"NVIDIA B200", 100, 148, 182642UL << 20},
};
static void *const CONTEXT = (void *)16;

struct counts null_gpu_counts;
__thread int current_device;
static __thread int last_error;

const struct card *card(void) {
    static const struct card *chosen;
    if (!chosen) {
        const char *name = getenv("NULL_GPU");
        chosen = &CARDS[name && !strcmp(name, "sm_100")];
    }
    return chosen;
}

int installed_devices(void) { return atoi(getenv("NULL_GPU_DEVICES") ?: "8"); }

/* Fills in the installed index of each visible device, and returns their number. */
static int visible_devices(int installed[MOST_DEVICES]) {
    const char *list = getenv("CUDA_VISIBLE_DEVICES");
    int count = 0;
    for (char *end; count < installed_devices(); count++) {
        int index = list ? strtol(list, &end, 10) : count;
        if (index < 0 || index >= installed_devices() || (list && end == list)) break;
        installed[count] = index;
        if (list) list = end + (*end == ',');
    }
    return count;
}

static int visible_count(void) { return visible_devices((int[MOST_DEVICES]){0}); }

void uuid_of(int installed_index, unsigned char uuid[16]) {
    memset(uuid, 0xab, 16);
    uuid[15] = installed_index;
}

int remembered(int error) { return error ? last_error = error : 0; }

void *new_handle(void) {
    static atomic_uintptr_t next = 4096;
    return (void *)atomic_fetch_add(&next, 16);
}

int cudaPeekAtLastError(void) { return last_error; }

int cudaGetLastError(void) {
    int error = last_error;
    last_error = 0;
    return error;
}

int cuGetErrorString(int error, const char **text) {
    *text = error == cudaErrorMemoryAllocation ? "out of memory" : "refused by the null GPU";
    return 0;
}
SAME_AS(cuGetErrorName, cuGetErrorString)

int cudaGetDeviceCount(int *count) { return (*count = visible_count()) ? 0 : remembered(cudaErrorNoDevice); }

int cudaSetDevice(int device) {
    if (device != current_device && (device < 0 || device >= visible_count())) return remembered(cudaErrorInvalidDevice);
    current_device = device;
    return 0;
}

int cudaDeviceGetAttribute(int *value, int attribute) {
    switch (attribute) {
#define ANSWER(name, answer) case cudaDevAttr##name: *value = (answer); return 0;
        ANSWER(ComputeCapabilityMajor, card()->capability / 10)
        ANSWER(ComputeCapabilityMinor, card()->capability % 10)
        ANSWER(MultiProcessorCount, card()->multiprocessors)
        ANSWER(WarpSize, 32)
        ANSWER(MaxThreadsPerBlock, 1024)
        ANSWER(MaxThreadsPerMultiProcessor, 2048)
        ANSWER(MaxBlocksPerMultiprocessor, 32)
        ANSWER(MaxBlockDimX, 1024)
        ANSWER(MaxBlockDimY, 1024)
        ANSWER(MaxBlockDimZ, 64)
        ANSWER(MaxGridDimX, INT32_MAX)
        ANSWER(MaxGridDimY, UINT16_MAX)
        ANSWER(MaxGridDimZ, UINT16_MAX)
        ANSWER(MaxRegistersPerBlock, 65536)
        ANSWER(MaxRegistersPerMultiprocessor, 65536)
        ANSWER(MaxSharedMemoryPerBlock, 48 << 10)
        ANSWER(MaxSharedMemoryPerBlockOptin, SHARED_MEMORY_LIMIT)
        ANSWER(MaxSharedMemoryPerMultiprocessor, SHARED_MEMORY_LIMIT + 1024)
        ANSWER(L2CacheSize, 50 << 20)
        ANSWER(ClockRate, 1980000)
        ANSWER(MemoryClockRate, 2619000)
        ANSWER(GlobalMemoryBusWidth, 5120)
        ANSWER(Integrated, 0)
        ANSWER(Reserved128, 0) /* the driver's CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED */
    }
    *value = 1; /* nearly all the others ask whether a feature is there */
    return 0;
}
SAME_AS(cuDeviceGetAttribute, cudaDeviceGetAttribute)

int cudaGetDeviceProperties(struct cudaDeviceProp *out, int device) {
    int installed[MOST_DEVICES];
    if (device < 0 || device >= visible_devices(installed)) return remembered(cudaErrorInvalidDevice);
    *out = (struct cudaDeviceProp){.totalGlobalMem = card()->bytes, .pciBusID = installed[device]};
    strcpy(out->name, card()->name);
    uuid_of(installed[device], (unsigned char *)out->uuid.bytes);
#define COPY(field, name) { int value; cudaDeviceGetAttribute(&value, cudaDevAttr##name); out->field = value; }
    COPY(major, ComputeCapabilityMajor)
    COPY(minor, ComputeCapabilityMinor)
    COPY(multiProcessorCount, MultiProcessorCount)
    COPY(warpSize, WarpSize)
    COPY(maxThreadsPerBlock, MaxThreadsPerBlock)
    COPY(maxThreadsPerMultiProcessor, MaxThreadsPerMultiProcessor)
    COPY(maxBlocksPerMultiProcessor, MaxBlocksPerMultiprocessor)
    COPY(maxThreadsDim[0], MaxBlockDimX)
    COPY(maxThreadsDim[1], MaxBlockDimY)
    COPY(maxThreadsDim[2], MaxBlockDimZ)
    COPY(maxGridSize[0], MaxGridDimX)
    COPY(maxGridSize[1], MaxGridDimY)
    COPY(maxGridSize[2], MaxGridDimZ)
    COPY(regsPerBlock, MaxRegistersPerBlock)
    COPY(regsPerMultiprocessor, MaxRegistersPerMultiprocessor)
    COPY(sharedMemPerBlock, MaxSharedMemoryPerBlock)
    COPY(sharedMemPerBlockOptin, MaxSharedMemoryPerBlockOptin)
    COPY(sharedMemPerMultiprocessor, MaxSharedMemoryPerMultiprocessor)
    COPY(l2CacheSize, L2CacheSize)
    COPY(memoryBusWidth, GlobalMemoryBusWidth)
    COPY(unifiedAddressing, UnifiedAddressing)
    COPY(cooperativeLaunch, CooperativeLaunch)
    COPY(clusterLaunch, ClusterLaunch)
    return 0;
}

int cudaDeviceGetPCIBusId(char *text, int size, int device) {
    snprintf(text, size, "0000:%02x:00.0", device);
    return 0;
}

int cuDeviceGet(int *device, int ordinal) {
    *device = ordinal;
    return 0;
}

int cuCtxGetCurrent(void **context) {
    *context = CONTEXT;
    return 0;
}
SAME_AS(cuDevicePrimaryCtxRetain, cuCtxGetCurrent)

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
    *flags = 0;
    *active = device == current_device;
    return 0;
}

int cuCtxGetLimit(size_t *limit) {
    *limit = 1 << 20;
    return 0;
}

GIVES(cudaGetDevice, current_device)
GIVES(cuCtxGetDevice, current_device)
GIVES(cuDeviceGetCount, visible_count())
GIVES(cudaDriverGetVersion, CUDA_VERSION_CODE)
GIVES(cudaRuntimeGetVersion, CUDA_VERSION_CODE)
GIVES(cuDriverGetVersion, CUDA_VERSION_CODE)
GIVES(cudaDeviceCanAccessPeer, 1)
SUCCEEDS(cudaDeviceEnablePeerAccess)
SUCCEEDS(cuInit)
SUCCEEDS(cuCtxSetCurrent)
SUCCEEDS(cuCtxSetLimit)
SUCCEEDS(cuLogsRegisterCallback)
SUCCEEDS(cuLogsUnregisterCallback)

static int unsupported(void) { return cudaErrorNotSupported; }

/* The real runtime asks for this first, so any of its functions that we do not replace returns an error. */
SAME_AS(cuGetExportTable, unsupported)

int cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version, uint64_t flags, int *status) {
    char newer[128];
    snprintf(newer, sizeof newer, "%s_v2", name);
    *function = dlsym(RTLD_DEFAULT, newer) ?: dlsym(RTLD_DEFAULT, name) ?: (void *)unsupported;
    if (status) *status = cudaDriverEntryPointSuccess;
    return 0;
}

int cudaGetDriverEntryPoint(const char *name, void **function, uint64_t flags, int *status) {
    return cudaGetDriverEntryPointByVersion(name, function, CUDA_VERSION_CODE, flags, status);
}

/* torch registers a handler that forbids CUDA in a forked child. The null GPU survives a fork, so it is left out. */
int __register_atfork(void *before, void *in_parent, void *in_child, void *library) {
    Dl_info origin;
    if (in_child && dladdr(in_child, &origin) && strstr(origin.dli_fname, "/libtorch")) return 0;
    __typeof__(__register_atfork) *real = dlsym(RTLD_NEXT, "__register_atfork");
    return real(before, in_parent, in_child, library);
}
