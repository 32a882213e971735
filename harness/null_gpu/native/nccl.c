/* NCCL without peers. Every call is checked and recorded, and none moves data. */
#include "null_gpu.h"
#include <pthread.h>
#include <unistd.h>

enum { NCCL_VERSION_CODE = 23007, NCCL_INVALID_ARGUMENT = 4, NCCL_IN_PROGRESS = 7, NO_PEER = -1 };
typedef struct { char bytes[128]; } unique_id;
struct communicator { int size, rank, reported_error; atomic_bool closed; };

/* Read by probes.py. Communicators are never freed, so an address names one for good. */
struct call { const char *name; struct communicator *communicator; size_t bytes; int size, peer; };
struct call *null_gpu_nccl_calls;
size_t null_gpu_nccl_call_count;

static void record(const char *name, struct communicator *communicator, size_t bytes, int peer) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static size_t capacity;
    pthread_mutex_lock(&lock);
    if (null_gpu_nccl_call_count == capacity)
        null_gpu_nccl_calls = reallocarray(null_gpu_nccl_calls, capacity = 2 * capacity + 4096, sizeof(struct call));
    null_gpu_nccl_calls[null_gpu_nccl_call_count++] = (struct call){name, communicator, bytes, communicator->size, peer};
    pthread_mutex_unlock(&lock);
}

int ncclGetUniqueId(unique_id *id) {
    memset(id, 0, sizeof *id);
    return 0;
}

struct config { size_t bytes; unsigned magic, version; int blocking; };

int ncclCommInitRankConfig(struct communicator **out, int size, unique_id id, int rank, const struct config *config) {
    int error = injected_error("ncclCommInitRank");
    if (error) return error;
    *(*out = malloc(sizeof **out)) = (struct communicator){size, rank};
    record("ncclCommInitRank", *out, 0, NO_PEER);
    if (!injected_hang("ncclCommInitRank", &error)) return 0;
    while (!config || config->blocking) pause(); /* the caller has nothing yet that it could abort */
    (*out)->reported_error = error ?: NCCL_IN_PROGRESS;
    return NCCL_IN_PROGRESS;
}

int ncclCommInitRank(struct communicator **out, int size, unique_id id, int rank) {
    return ncclCommInitRankConfig(out, size, id, rank, NULL);
}

int ncclCommDestroy(struct communicator *communicator) {
    if (!communicator) return 0; /* as in NCCL. torch passes none when it aborts a second time */
    communicator->closed = true;
    if (communicator->reported_error == NCCL_IN_PROGRESS) communicator->reported_error = 0;
    record("ncclCommDestroy", communicator, 0, NO_PEER);
    return 0;
}
SAME_AS(ncclCommAbort, ncclCommDestroy)

int ncclCommCount(struct communicator *communicator, int *size) {
    *size = communicator->size;
    return 0;
}

int ncclCommUserRank(struct communicator *communicator, int *rank) {
    *rank = communicator->rank;
    return 0;
}

int ncclCommGetAsyncError(struct communicator *communicator, int *error) {
    *error = communicator->reported_error;
    return 0;
}

const char *ncclGetErrorString(void) { return "refused by the null GPU"; }
SAME_AS(ncclGetLastError, ncclGetErrorString)
GIVES(ncclGetVersion, NCCL_VERSION_CODE)
SUCCEEDS(ncclGroupStart)
SUCCEEDS(ncclGroupEnd)
SUCCEEDS(ncclCommFinalize)
SUCCEEDS(ncclCommWindowRegister)
SUCCEEDS(ncclCommWindowDeregister)
SUCCEEDS(ncclMemFree)
int ncclMemAlloc(void) { return REFUSE(NCCL_INVALID_ARGUMENT, "NCCL has no memory of its own here"); }

static bool is_unusable(const void *buffer) { return buffer && !(is_device_address(buffer) && is_mapped(buffer)); }

static int enqueue(const char *name, const void *source, const void *target, size_t count, int type, int peer,
                   struct communicator *communicator, void *stream) {
    static const int ELEMENT_BYTES[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1}; /* by ncclDataType_t */
    if (communicator->closed) return REFUSE(NCCL_INVALID_ARGUMENT, "%s on a closed communicator", name);
    if (peer >= communicator->size) return REFUSE(NCCL_INVALID_ARGUMENT, "%s names the absent rank %d", name, peer);
    if (count && (is_unusable(source) || is_unusable(target)))
        return REFUSE(NCCL_INVALID_ARGUMENT, "%s was given host memory, or memory that was released", name);
    record(name, communicator, count * ELEMENT_BYTES[type], peer);
    if (injected_hang(name, &communicator->reported_error)) block_stream(stream, &communicator->closed);
    return injected_error(name);
}

#define COLLECTIVE(name, peer, ...)                                                                                  \
    int name(void *source, void *target, size_t count, int type, ##__VA_ARGS__, void *communicator, void *stream) { \
        return enqueue(#name, source, target, count, type, peer, communicator, stream);                              \
    }
COLLECTIVE(ncclAllReduce, NO_PEER, int operation)
COLLECTIVE(ncclReduceScatter, NO_PEER, int operation)
COLLECTIVE(ncclReduce, root, int operation, int root)
COLLECTIVE(ncclAllGather, NO_PEER)
COLLECTIVE(ncclAlltoAll, NO_PEER)
COLLECTIVE(ncclGather, root, int root)
COLLECTIVE(ncclBroadcast, root, int root)

#define WITH_ONE_BUFFER(name, recorded_as)                                                   \
    int name(void *buffer, size_t count, int type, int peer, void *communicator, void *stream) { \
        return enqueue(#recorded_as, buffer, NULL, count, type, peer, communicator, stream);     \
    }
WITH_ONE_BUFFER(ncclBcast, ncclBroadcast)
WITH_ONE_BUFFER(ncclSend, ncclSend)
WITH_ONE_BUFFER(ncclRecv, ncclRecv)
