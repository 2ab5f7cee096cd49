/* Enough of libcuda for the real cuda-python to launch through. It keeps what it was last given, for tests to read. */
#include <stdint.h>
#include <string.h>

enum { INVALID_VALUE = 1, INVALID_CONTEXT = 201, NOT_FOUND = 500, MOST_ARGUMENTS = 16 };

struct {
    /* set by tests */
    int64_t major, minor, next_status, argument_bytes[MOST_ARGUMENTS];
    /* set by calls */
    int64_t launches, encodes, attribute, context, stream, grid[3], block[3], shared, shared_limit;
    unsigned char arguments[MOST_ARGUMENTS][128];
    char image[4], name[64];
} seen;

static __thread intptr_t contexts[8];
static __thread int depth;
int context_depth(void) { return depth; }

static int cuInit(unsigned flags) { return 0; }
static int cuDriverGetVersion(int *version) { *version = 13000; return 0; }
static int cuDeviceGet(int *device, int index) { *device = index; return 0; }
static int cuDevicePrimaryCtxRetain(intptr_t *context, int device) { *context = 100 + device; return 0; }
static int cuCtxGetCurrent(intptr_t *context) { *context = contexts[depth]; return 0; }
static int cuCtxPushCurrent(intptr_t context) { contexts[++depth] = context; return 0; }
static int cuCtxPopCurrent(intptr_t *context) { *context = contexts[depth--]; return 0; }

static int cuDeviceGetAttribute(int *value, int attribute, int device) {
    switch (attribute) {
        case 16: *value = 132; return 0;
        case 75: *value = seen.major; return 0;
        case 76: *value = seen.minor; return 0;
        case 97: *value = 232448; return 0;
    }
    return INVALID_VALUE;
}

/* A module, and each function in it, is just the context that it was loaded in. */
static int cuModuleLoadData(intptr_t *module, const char *image) {
    memcpy(seen.image, image, sizeof seen.image);
    return (*module = contexts[depth]) ? 0 : INVALID_CONTEXT;
}
static int cuModuleGetFunction(intptr_t *function, intptr_t module, const char *name) {
    strncpy(seen.name, name, sizeof seen.name - 1);
    *function = module;
    return 0;
}
static int cuFuncGetAttribute(int *value, int attribute, intptr_t function) {
    *value = 1024;
    return attribute == 1 ? 0 : INVALID_VALUE;
}
static int cuFuncSetAttribute(intptr_t function, int attribute, int value) {
    seen.shared_limit = value;
    return attribute == 8 ? 0 : INVALID_VALUE;
}
static int cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, intptr_t function, int threads, size_t shared) {
    *blocks = shared > 100000 ? 1 : 2048 / threads;
    return function == contexts[depth] ? 0 : INVALID_CONTEXT;
}

struct attribute { int id, padding, value; };
struct configuration { unsigned grid[3], block[3], shared; intptr_t stream; struct attribute *attributes; unsigned count; };

static int cuLaunchKernelEx(struct configuration *given, intptr_t function, void **arguments, void **extra) {
    if (function != contexts[depth]) return INVALID_CONTEXT;
    if (extra || given->shared > seen.shared_limit || given->count > 1) return INVALID_VALUE;
    for (int i = 0; i < 3; i++) {
        if (!given->grid[i]) return INVALID_VALUE;
        seen.grid[i] = given->grid[i], seen.block[i] = given->block[i];
    }
    seen.launches++, seen.context = function, seen.stream = given->stream, seen.shared = given->shared;
    seen.attribute = given->count && given->attributes->value ? given->attributes->id : 0;
    for (int i = 0; i < MOST_ARGUMENTS && seen.argument_bytes[i]; i++)
        memcpy(seen.arguments[i], arguments[i], seen.argument_bytes[i]);
    return seen.next_status;
}

/* Applies the limits in the driver's manual, and returns the request itself as the descriptor. */
static int cuTensorMapEncodeTiled(void *map, int type, unsigned rank, uint64_t address, const uint64_t *extents,
                                  const uint64_t *pitches, const unsigned *box, const unsigned *steps, int interleave,
                                  int swizzle, int promotion, int fill) {
    struct { uint64_t address, extents[5], pitches[4]; unsigned box[5], type, swizzle, promotion; } request = {
        .address = address, .type = type, .swizzle = swizzle, .promotion = promotion};
    if (!contexts[depth]) return INVALID_CONTEXT;
    if (rank < 1 || rank > 5 || address % 16 || !pitches || interleave || fill) return INVALID_VALUE;
    for (unsigned i = 0; i < rank; i++) {
        if (!extents[i] || !box[i] || box[i] > 256 || steps[i] != 1 || (i && pitches[i - 1] % 16)) return INVALID_VALUE;
        request.extents[i] = extents[i], request.box[i] = box[i];
        if (i) request.pitches[i - 1] = pitches[i - 1];
    }
    seen.encodes++;
    memset(map, 0, 128);
    memcpy(map, &request, sizeof request);
    return 0;
}

int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *result) {
#define OFFER(offered) if (!strcmp(name, #offered)) { *function = (void *)offered; return 0; }
    OFFER(cuDriverGetVersion)
    OFFER(cuInit) OFFER(cuDeviceGet) OFFER(cuDeviceGetAttribute) OFFER(cuDevicePrimaryCtxRetain)
    OFFER(cuCtxGetCurrent) OFFER(cuCtxPushCurrent) OFFER(cuCtxPopCurrent)
    OFFER(cuModuleLoadData) OFFER(cuModuleGetFunction) OFFER(cuFuncGetAttribute) OFFER(cuFuncSetAttribute)
    OFFER(cuOccupancyMaxActiveBlocksPerMultiprocessor) OFFER(cuTensorMapEncodeTiled)
    OFFER(cuLaunchKernelEx)
    *function = strcmp(name, "cuGetProcAddress") ? 0 : (void *)cuGetProcAddress_v2;
    return *function ? 0 : NOT_FOUND;
}
