/* Streams, events and graphs. All work is done at once, unless it stands behind a collective that hangs. */
#include "null_gpu.h"
#include <unistd.h>

/* A stream or an event. It is held up while `until` points to false. */
struct queue { atomic_bool *_Atomic until; };

static struct queue default_streams[MOST_DEVICES], whole_device;
static atomic_bool capturing;
static unsigned long long captures;

static struct queue *queue_of(void *stream) {
    return (uintptr_t)stream <= 2 ? &default_streams[current_device] : stream; /* 1 and 2 name default streams too */
}

static bool is_held_up(struct queue *queue) {
    atomic_bool *until = queue->until;
    return until && !*until;
}

static void wait_for(struct queue *queue) {
    while (is_held_up(queue)) usleep(1000);
}

void block_stream(void *stream, atomic_bool *until) { queue_of(stream)->until = whole_device.until = until; }
void wait_for_stream(void *stream) { wait_for(queue_of(stream)); }
void wait_for_device(void) { wait_for(&whole_device); }

int cudaStreamCreate(struct queue **out) {
    *out = calloc(1, sizeof **out);
    return 0;
}
SAME_AS(cudaStreamCreateWithFlags, cudaStreamCreate)
SAME_AS(cudaStreamCreateWithPriority, cudaStreamCreate)
SAME_AS(cudaEventCreate, cudaStreamCreate)
SAME_AS(cudaEventCreateWithFlags, cudaStreamCreate)
SAME_AS(cudaIpcOpenEventHandle, cudaStreamCreate)

int cudaEventDestroy(struct queue *event) {
    free(event);
    return 0;
}
SUCCEEDS(cudaStreamDestroy)

int cudaIpcGetEventHandle(cudaIpcEventHandle_t *handle) {
    memset(handle, 1, sizeof *handle);
    return 0;
}

int cudaEventRecord(struct queue *event, void *stream) {
    event->until = queue_of(stream)->until;
    return 0;
}
SAME_AS(cudaEventRecordWithFlags, cudaEventRecord)

int cudaStreamWaitEvent(void *stream, struct queue *event) {
    if (is_held_up(event)) block_stream(stream, event->until);
    return 0;
}

int cudaStreamQuery(void *stream) { return is_held_up(queue_of(stream)) ? cudaErrorNotReady : 0; }
SAME_AS(cudaEventQuery, cudaStreamQuery)

int cudaStreamSynchronize(void *stream) {
    null_gpu_counts.synchronizations++;
    wait_for_stream(stream);
    return 0;
}
SAME_AS(cudaEventSynchronize, cudaStreamSynchronize)

int cudaDeviceSynchronize(void) { return cudaStreamSynchronize(&whole_device); }
SAME_AS(cuCtxSynchronize, cudaDeviceSynchronize)

int cudaEventElapsedTime(float *milliseconds) {
    *milliseconds = 1;
    return 0;
}

int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    *least = 0;
    *greatest = -5;
    return 0;
}

int cudaStreamGetPriority(void *stream, int *priority) {
    *priority = 0;
    return 0;
}

/* Graphs. While one stream captures, all streams of the process count as having joined it. */

int cudaStreamBeginCapture(void) {
    captures++;
    capturing = true;
    return 0;
}

int cudaStreamEndCapture(void *stream, void **graph) {
    capturing = false;
    *graph = new_handle();
    return 0;
}

int cudaStreamIsCapturing(void *stream, int *status) {
    *status = capturing ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
    return 0;
}

int cudaStreamGetCaptureInfo(void *stream, int *status, unsigned long long *id, void **graph, void **dependencies,
                             void **edges, size_t *dependency_count) {
    if (id) *id = captures;
    if (graph) *graph = &captures;
    if (dependency_count) *dependency_count = 0;
    return cudaStreamIsCapturing(stream, status);
}

int cudaGraphGetNodes(void *graph, void *nodes, size_t *count) {
    *count = 1; /* torch warns of an empty graph */
    return 0;
}

int cudaGraphLaunch(void) {
    null_gpu_counts.graph_launches++;
    return 0;
}

GIVES_HANDLE(cudaGraphInstantiateWithFlags)
SUCCEEDS(cudaGraphDestroy)
SUCCEEDS(cudaGraphExecDestroy)
SUCCEEDS(cudaThreadExchangeStreamCaptureMode)
