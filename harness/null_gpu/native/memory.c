/* Device memory is address space that nothing may touch. Allocations count against the card's size. */
#include "null_gpu.h"
#include <fcntl.h>
#include <pthread.h>
#include <search.h>
#include <sys/mman.h>
#include <unistd.h>

static const size_t PAGE = 4096, GRANULE = 2 << 20, ARENA_BYTES = 1UL << 45;

enum origin { ALLOCATED, MAPPED, IMPORTED, PINNED, REGISTERED };
struct range { char *start; size_t bytes; enum origin origin; int device; };
struct physical { size_t bytes; int device; };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void *ranges; /* a search tree of all memory that the card can reach */
static char *arena;
static size_t arena_used;
static atomic_size_t own_use[MOST_DEVICES], *in_use = own_use;

/* Processes that name one file share the cards. What one of them holds when it ends stays counted. */
__attribute__((constructor)) static void share_cards(void) {
    const char *path = getenv("NULL_GPU_SHARED");
    if (!path) return;
    int file = open(path, O_RDWR | O_CREAT, 0600);
    if (file < 0 || ftruncate(file, sizeof own_use)) exit(REFUSE(1, "cannot share the cards through %s", path));
    in_use = mmap(NULL, sizeof own_use, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
}

static int compare_ranges(const void *left, const void *right) {
    const struct range *a = left, *b = right;
    return a->start + a->bytes <= b->start ? -1 : b->start + b->bytes <= a->start;
}

static void add_range(void *start, size_t bytes, enum origin origin) {
    struct range *range = malloc(sizeof *range);
    *range = (struct range){start, bytes ?: 1, origin, current_device};
    pthread_mutex_lock(&lock);
    tsearch(range, &ranges, compare_ranges);
    pthread_mutex_unlock(&lock);
}

/* A range that overlaps these bytes, or one of no bytes. */
static struct range find_range(const void *start, size_t bytes, bool and_remove) {
    struct range wanted = {(char *)start, bytes}, found = {0};
    pthread_mutex_lock(&lock);
    struct range **node = tfind(&wanted, &ranges, compare_ranges), *range = node ? *node : NULL;
    if (range) found = *range;
    if (range && and_remove) {
        tdelete(range, &ranges, compare_ranges);
        free(range);
    }
    pthread_mutex_unlock(&lock);
    return found;
}

static void *map_pages(size_t bytes, int protection) {
    void *start = mmap(NULL, bytes, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) exit(REFUSE(1, "cannot reserve %zu bytes of address space", bytes));
    return start;
}

/* Addresses are never given out twice, so a stale pointer stays unmapped. */
static void *new_addresses(size_t bytes) {
    pthread_mutex_lock(&lock);
    if (!arena) arena = (char *)(((uintptr_t)map_pages(ARENA_BYTES + GRANULE, PROT_NONE) + GRANULE) & -GRANULE);
    char *start = arena + arena_used;
    arena_used += (bytes + GRANULE) & -GRANULE;
    pthread_mutex_unlock(&lock);
    if (arena_used > ARENA_BYTES) exit(REFUSE(1, "out of address space"));
    return start;
}

static bool take(int device, size_t bytes) {
    if (atomic_fetch_add(&in_use[device], bytes) + bytes <= card()->bytes) return true;
    in_use[device] -= bytes;
    return false;
}

bool is_device_address(const void *address) { return arena && (uintptr_t)address - (uintptr_t)arena < ARENA_BYTES; }
bool is_mapped(const void *address) { return find_range(address, 1, false).bytes; }
size_t bytes_in_use(int device) { return in_use[device]; }

int cudaMemGetInfo(size_t *available, size_t *total) {
    *total = card()->bytes;
    *available = *total - bytes_in_use(current_device);
    return 0;
}
SAME_AS(cuMemGetInfo_v2, cudaMemGetInfo)

int cudaMalloc(void **out, size_t bytes) {
    *out = NULL;
    if (!bytes) return 0;
    int error = injected_error("cudaMalloc") ?: take(current_device, bytes) ? 0 : cudaErrorMemoryAllocation;
    if (!error) add_range(*out = new_addresses(bytes), bytes, ALLOCATED);
    return remembered(error);
}

int cudaFree(void *start) {
    if (!start) return 0;
    wait_for_device();
    struct range range = find_range(start, 1, true);
    if (range.origin == ALLOCATED) in_use[range.device] -= range.bytes;
    return 0;
}

int cudaGetSymbolAddress(void **out) {
    add_range(*out = new_addresses(GRANULE), GRANULE, MAPPED);
    return 0;
}

/* Virtual memory, for expandable segments and the memory saver */

int cuMemAddressReserve(void **out, size_t bytes) {
    *out = new_addresses(bytes);
    return 0;
}

int cuMemGetAllocationGranularity(size_t *bytes) {
    *bytes = GRANULE;
    return 0;
}

int cuMemCreate(struct physical **out, size_t bytes, const struct { int type, handles, location, device; } *wanted) {
    if (!take(wanted->device, bytes)) return cudaErrorMemoryAllocation;
    *(*out = malloc(sizeof **out)) = (struct physical){bytes, wanted->device};
    return 0;
}

int cuMemRelease(struct physical *memory) {
    in_use[memory->device] -= memory->bytes;
    free(memory);
    return 0;
}

int cuMemMap(void *start, size_t bytes) {
    if (find_range(start, bytes, false).bytes) return REFUSE(cudaErrorInvalidValue, "%p is mapped already", start);
    add_range(start, bytes, MAPPED);
    return 0;
}

int cuMemUnmap(void *start, size_t bytes) {
    while (find_range(start, bytes, true).bytes) continue;
    return 0;
}

int cuMemExportToShareableHandle(void) {
    return REFUSE(cudaErrorNotSupported, "an expandable segment was shared, which most containers forbid");
}

SUCCEEDS(cuMemAddressFree)
SUCCEEDS(cuMemSetAccess)

/* Host memory that the card can reach. It is real, but costs nothing until it is written. */

int cudaHostAlloc(void **out, size_t bytes) {
    add_range(*out = map_pages(bytes ?: 1, PROT_READ | PROT_WRITE), bytes, PINNED);
    return 0;
}
SAME_AS(cudaMallocHost, cudaHostAlloc)

int cudaHostRegister(void *start, size_t bytes) {
    if (find_range(start, bytes, false).bytes) return remembered(cudaErrorHostMemoryAlreadyRegistered);
    add_range(start, bytes, REGISTERED);
    return 0;
}

int cudaFreeHost(void *start) {
    struct range range = find_range(start, 1, true);
    if (range.origin == PINNED) munmap(range.start, range.bytes);
    return 0;
}
SAME_AS(cudaHostUnregister, cudaFreeHost)

/* Questions about a pointer */

int cudaPointerGetAttributes(struct cudaPointerAttributes *out, void *address) {
    struct range range = find_range(address, 1, false);
    out->type = is_device_address(address) ? cudaMemoryTypeDevice
                : range.bytes              ? cudaMemoryTypeHost
                                           : cudaMemoryTypeUnregistered;
    out->device = range.bytes ? range.device : current_device;
    out->devicePointer = out->type == cudaMemoryTypeUnregistered ? NULL : address;
    out->hostPointer = out->type == cudaMemoryTypeDevice ? NULL : address;
    return 0;
}

/* Triton's launcher asks for the device pointer of each argument. */
int cuPointerGetAttribute(void **out, int attribute, void *address) {
    *out = address;
    return is_device_address(address) || is_mapped(address) ? 0 : cudaErrorInvalidValue;
}
SUCCEEDS(cuPointerGetAttributes)

int cuMemGetAddressRange_v2(void **start, size_t *bytes, void *address) {
    struct range range = find_range(address, 1, false);
    if (start) *start = range.start;
    if (bytes) *bytes = range.bytes;
    return range.bytes ? 0 : cudaErrorSymbolNotFound;
}

/* Sharing between processes. A handle carries only the size. */

int cudaIpcGetMemHandle(cudaIpcMemHandle_t *handle, void *start) {
    struct range range = find_range(start, 1, false);
    int error = injected_error("cudaIpcGetMemHandle");
    if (!range.bytes || range.origin != ALLOCATED)
        error = REFUSE(cudaErrorInvalidValue, "%p does not come from cudaMalloc, and cannot be shared", start);
    memset(handle, 0, sizeof *handle);
    memcpy(handle, &range, sizeof range); /* with the address, since torch tells handles apart by their bytes */
    return remembered(error);
}

int cudaIpcOpenMemHandle(void **out, cudaIpcMemHandle_t handle) {
    struct range theirs;
    memcpy(&theirs, &handle, sizeof theirs);
    int error = injected_error("cudaIpcOpenMemHandle");
    if (!error) add_range(*out = new_addresses(theirs.bytes), theirs.bytes, IMPORTED);
    return remembered(error);
}

int cudaIpcCloseMemHandle(void *start) {
    find_range(start, 1, true);
    return 0;
}

/* Copies */

/* Whole pages are handed back instead of written, so that offloading a large model takes no memory. */
static void clear(char *start, size_t bytes) {
    char *first = (char *)(((uintptr_t)start + PAGE - 1) & -PAGE), *end = (char *)((uintptr_t)(start + bytes) & -PAGE);
    if (bytes < 256 * PAGE || madvise(first, end - first, MADV_DONTNEED)) first = end = start;
    memset(start, 0, first - start);
    memset(end, 0, start + bytes - end);
}

static bool is_released(const void *address) { return is_device_address(address) && !is_mapped(address); }

int cudaMemcpyAsync(void *to, const void *from, size_t bytes) {
    if (!bytes) return 0;
    null_gpu_counts.copies++;
    if (is_released(to) || is_released(from))
        return remembered(REFUSE(cudaErrorIllegalAddress, "a copy from %p to %p touches released memory", from, to));
    if (is_device_address(to)) return 0;
    if (is_device_address(from)) clear(to, bytes);
    else memmove(to, from, bytes);
    return 0;
}

int cudaMemcpy(void *to, const void *from, size_t bytes) {
    wait_for_stream(NULL);
    return cudaMemcpyAsync(to, from, bytes);
}

int cudaMemsetAsync(void *start, int value, size_t bytes) { return cudaMemcpyAsync(start, start, bytes); }
SAME_AS(cudaMemset, cudaMemsetAsync)
SUCCEEDS(cudaMemcpyPeerAsync)
SUCCEEDS(cudaMemcpyToSymbol)
