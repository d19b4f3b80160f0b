/* A stand-in for libcuda that runs no cubin. Memory is the host's, and each launch is printed as JSON.
   It shows what the real bindings make of our calls. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef uint64_t u64;
typedef struct { int id; char pad[4]; union { unsigned words[3]; char pad[64]; } value; } Attribute;
typedef struct { unsigned grid[3], block[3], shared; void *stream; Attribute *attributes; unsigned count; } Config;
enum { INVALID_VALUE = 1, INVALID_CONTEXT = 201, NOT_FOUND = 500 };

static __thread int depth;
static int encodings, shared_limit;
#define OK(body) { body; return 0; }
#define IN_CONTEXT(body) { if (!depth) return INVALID_CONTEXT; body; return 0; }

int cuGetProcAddress_v2(const char *name, void **found, int version, u64 flags, int *status) {
  Dl_info self;
  dladdr((void *)cuGetProcAddress_v2, &self);
  *found = dlsym(dlopen(self.dli_fname, RTLD_NOW), name);
  return 0;
}
int cuInit(unsigned flags) OK()
int cuDriverGetVersion(int *version) OK(*version = 13000)
int cuDeviceGetCount(int *count) OK(*count = 1)
int cuDeviceGet(int *device, int index) OK(*device = index)
int cuDeviceGetName(char *name, int size, int device) OK(strcpy(name, "Recording H100"))
int cuDeviceGetUuid(char *uuid, int device) OK(memset(uuid, 0, 16); uuid[15] = 0xab)
int cuDeviceTotalMem(size_t *size, int device) OK(*size = 1ull << 32)
int cuDeviceGetAttribute(int *value, int which, int device)
    OK(*value = which == 75 ? 9 : which == 36 ? 2619000 : which == 37 ? 5120 :
                which == 87 ? atoi(getenv("F64_RATIO")) : 0)
int cuDevicePrimaryCtxRetain(u64 *context, int device) OK(*context = 0xc0)
int cuCtxPushCurrent(u64 context) OK(depth += context == 0xc0)
int cuCtxPopCurrent(u64 *context) IN_CONTEXT(depth--)
int cuCtxSynchronize(void) IN_CONTEXT()
int cuMemAlloc(void **address, size_t size) IN_CONTEXT(posix_memalign(address, 256, size))
int cuMemFree(void *address) IN_CONTEXT(free(address))
int cuMemcpyHtoDAsync(void *to, void *from, size_t size, u64 stream) IN_CONTEXT(memcpy(to, from, size))
int cuMemcpyDtoHAsync(void *to, void *from, size_t size, u64 stream) IN_CONTEXT(memcpy(to, from, size))
int cuMemcpyDtoDAsync(void *to, void *from, size_t size, u64 stream) IN_CONTEXT(memcpy(to, from, size))
int cuMemsetD8Async(void *to, unsigned char byte, size_t size, u64 stream) IN_CONTEXT(memset(to, byte, size))
int cuStreamCreate(u64 *stream, unsigned flags) IN_CONTEXT(static u64 last = 100; *stream = ++last)
int cuStreamSynchronize(u64 stream) IN_CONTEXT()
int cuStreamBeginCapture(u64 stream, int mode) IN_CONTEXT()
int cuStreamEndCapture(u64 stream, u64 *graph) IN_CONTEXT(*graph = 7)
int cuGraphInstantiateWithFlags(u64 *executable, u64 graph, u64 flags) IN_CONTEXT(*executable = graph + 1)
int cuGraphDestroy(u64 graph) IN_CONTEXT()
int cuGraphExecDestroy(u64 executable) IN_CONTEXT()
int cuGraphUpload(u64 executable, u64 stream) IN_CONTEXT()
int cuGraphLaunch(u64 executable, u64 stream) IN_CONTEXT(if (executable != 8) return INVALID_VALUE)
int cuEventCreate(u64 *event, unsigned flags) IN_CONTEXT(*event = 9)
int cuEventRecord(u64 event, u64 stream) IN_CONTEXT()
int cuEventSynchronize(u64 event) IN_CONTEXT()
int cuEventElapsedTime(float *milliseconds, u64 start, u64 end) IN_CONTEXT(*milliseconds = 2)
int cuModuleLoadData(u64 *module, char *image) IN_CONTEXT(if (memcmp(image, "\177ELF", 4)) return INVALID_VALUE)
int cuModuleUnload(u64 module) IN_CONTEXT()
int cuModuleGetFunction(char **function, u64 module, char *name) IN_CONTEXT(*function = strdup(name))
int cuFuncSetAttribute(char *function, int which, int value) IN_CONTEXT(if (which == 8) shared_limit = value)

int cuTensorMapEncodeTiled(u64 *map, int type, unsigned rank, u64 address, u64 *shape, u64 *strides,
                           unsigned *box, unsigned *steps, int interleave, int swizzle, int promotion, int fill) {
  u64 fields[] = {address, type, rank, shape[0], shape[1], strides[0], box[0], box[1], swizzle, ++encodings};
  IN_CONTEXT(memcpy(map, fields, sizeof fields))
}
int cuTensorMapReplaceAddress(u64 *map, u64 address) IN_CONTEXT(if ((u64)map % 64) return INVALID_VALUE; *map = address)

/* The kernel called "mapped" takes a tensor map and a pointer. Given real memory, it copies 1 KiB. */
int cuLaunchKernelEx(Config *config, char *name, u64 **arguments, void **extra) {
  if (!depth) return INVALID_CONTEXT;
  if (strcmp(name, "mapped")) return 0;
  if (*arguments[1] > 8192) memcpy((void *)*arguments[1], (void *)(arguments[0][0] - 16), 1024);
  printf("{\"launch\": [%u, %u, %u, %u, %u, %u, %u, %d], \"stream\": %lu, \"pointer\": %lu, \"attributes\": [",
         config->grid[0], config->grid[1], config->grid[2], config->block[0], config->block[1], config->block[2],
         config->shared, shared_limit, (u64)config->stream, *arguments[1]);
  for (unsigned i = 0; i < config->count; i++) {
    unsigned *words = config->attributes[i].value.words;
    printf("%s[%d, %u, %u, %u]", i ? ", " : "", config->attributes[i].id, words[0], words[1], words[2]);
  }
  printf("], \"map\": [");
  for (int i = 0; i < 10; i++) printf("%s%lu", i ? ", " : "", arguments[0][i]);
  printf("]}\n");
  return fflush(stdout);
}
