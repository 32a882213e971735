/* What the files of the null GPU share.
 *
 * The library is preloaded, so its functions come before those of the CUDA runtime, cuBLAS and NCCL, and it is also
 * found as libcuda.so.1 and libnvidia-ml.so.1. A function declares its parameters only as far as it reads them, which
 * the x86-64 calling convention allows. The runtime and the driver number their errors alike. */
#pragma once
#define _GNU_SOURCE
#include <driver_types.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <vector_types.h>

#pragma GCC visibility push(hidden)

#define SUCCEEDS(name) int name(void) { return 0; }
#define GIVES(name, value) int name(int *out) { *out = (value); return 0; }
#define GIVES_HANDLE(name) int name(void **out) { *out = new_handle(); return 0; }
#define SAME_AS(name, other) extern __typeof__(other) name __attribute__((alias(#other)));
#define REFUSE(error, ...) (fprintf(stderr, "null GPU: " __VA_ARGS__), fputc('\n', stderr), (error))

enum { MOST_DEVICES = 16, CUDA_VERSION_CODE = 13000, SHARED_MEMORY_LIMIT = 232448 };

/* device.c */
struct card { const char *name; int capability, multiprocessors; size_t bytes; };
const struct card *card(void);
int installed_devices(void);
void uuid_of(int installed_index, unsigned char uuid[16]);
extern __thread int current_device;
int remembered(int error); /* for cudaGetLastError */
void *new_handle(void);

/* memory.c */
bool is_device_address(const void *address);
bool is_mapped(const void *address);
size_t bytes_in_use(int device);

/* streams.c */
void block_stream(void *stream, atomic_bool *until);
void wait_for_stream(void *stream);
void wait_for_device(void);

/* faults.c */
int injected_error(const char *call);
bool injected_hang(const char *call, int *reported);

#pragma GCC visibility pop

/* Read by probes.py. */
struct counts { atomic_long launches, products, copies, graph_launches, synchronizations; };
extern struct counts null_gpu_counts;
