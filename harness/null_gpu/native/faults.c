/* One fault at a time lies in wait for a call, by the call's name. */
#include "null_gpu.h"
#include <fnmatch.h>

static struct { char pattern[64]; int error; bool hangs; atomic_int calls_left; } fault;

void null_gpu_inject(const char *pattern, int error, int hangs, int calls_to_pass) {
    snprintf(fault.pattern, sizeof fault.pattern, "%s", pattern);
    fault.error = error;
    fault.hangs = hangs;
    fault.calls_left = calls_to_pass + 1;
}

/* For processes in which none of our code runs. */
__attribute__((constructor)) static void inject_from_environment(void) {
    char pattern[64];
    int error, hangs, calls_to_pass;
    if (sscanf(getenv("NULL_GPU_FAULT") ?: "", "%63s %d %d %d", pattern, &error, &hangs, &calls_to_pass) == 4)
        null_gpu_inject(pattern, error, hangs, calls_to_pass);
}

static bool strikes(const char *call, bool hang) {
    return fault.calls_left > 0 && fault.hangs == hang && !fnmatch(fault.pattern, call, 0) && !--fault.calls_left;
}

int injected_error(const char *call) { return strikes(call, false) ? fault.error : 0; }

bool injected_hang(const char *call, int *reported) {
    if (!strikes(call, true)) return false;
    *reported = fault.error;
    return true;
}
