/* NVML. It ignores CUDA_VISIBLE_DEVICES, and a device's handle is its index plus one. */
#include "null_gpu.h"

enum { NVML_INVALID_ARGUMENT = 2, NVML_NOT_SUPPORTED = 3 };

SUCCEEDS(nvmlInit)
SUCCEEDS(nvmlInit_v2)
SUCCEEDS(nvmlInitWithFlags)
SUCCEEDS(nvmlShutdown)
SUCCEEDS(nvmlDeviceGetHandleByPciBusId_v2)
SUCCEEDS(nvmlDeviceGetNvLinkRemoteDeviceType)
SUCCEEDS(nvmlDeviceGetNvLinkRemotePciInfo_v2)
GIVES(nvmlDeviceGetCount_v2, installed_devices())
GIVES(nvmlSystemGetCudaDriverVersion, CUDA_VERSION_CODE)
GIVES(nvmlSystemGetCudaDriverVersion_v2, CUDA_VERSION_CODE)

int nvmlDeviceGetGpuFabricInfoV(void) { return NVML_NOT_SUPPORTED; }

int nvmlSystemGetDriverVersion(char *text, unsigned size) {
    snprintf(text, size, "580.65.06");
    return 0;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, uintptr_t *device) {
    *device = index + 1;
    return (int)index < installed_devices() ? 0 : NVML_INVALID_ARGUMENT;
}

int nvmlDeviceGetName(uintptr_t device, char *text, unsigned size) {
    snprintf(text, size, "%s", card()->name);
    return 0;
}

int nvmlDeviceGetUUID(uintptr_t device, char *text) {
    unsigned char uuid[16];
    uuid_of(device - 1, uuid);
    text += sprintf(text, "GPU");
    for (int i = 0; i < 16; i++)
        text += sprintf(text, i == 0 || i == 4 || i == 6 || i == 8 || i == 10 ? "-%02x" : "%02x", uuid[i]);
    return 0;
}

int nvmlDeviceGetCudaComputeCapability(uintptr_t device, int *major, int *minor) {
    *major = card()->capability / 10;
    *minor = card()->capability % 10;
    return 0;
}

/* Each process has the cards to itself, so from outside they are empty. */
struct nvml_memory { uint64_t total, free, used; };
struct nvml_memory_v2 { unsigned version; uint64_t total, reserved, free, used; };

int nvmlDeviceGetMemoryInfo(uintptr_t device, struct nvml_memory *memory) {
    *memory = (struct nvml_memory){.total = card()->bytes, .free = card()->bytes};
    return 0;
}

int nvmlDeviceGetMemoryInfo_v2(uintptr_t device, struct nvml_memory_v2 *memory) {
    *memory = (struct nvml_memory_v2){memory->version, .total = card()->bytes, .free = card()->bytes};
    return 0;
}

int nvmlDeviceGetComputeRunningProcesses(uintptr_t device, unsigned *count) {
    *count = 0;
    return 0;
}
SAME_AS(nvmlDeviceGetComputeRunningProcesses_v3, nvmlDeviceGetComputeRunningProcesses)

int nvmlDeviceGetP2PStatus(uintptr_t device, uintptr_t peer, int capability, int *status) {
    *status = 0; /* connected */
    return 0;
}
