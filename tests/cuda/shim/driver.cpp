// Stands in for the CUDA driver, with the rules that its documentation gives for contexts, streams and graphs.
//
// SHIM_CAPABILITY, SHIM_MEMORY (in MB) and SHIM_GRAPHS (after so many the card fails) choose what card it is.
// So do SHIM_UUID, SHIM_DRIVER (its CUDA version), SHIM_INIT_STATUS (of cuInit) and SHIM_CORRUPT (wrong results).
#include "driver.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

enum Status { SUCCESS = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NO_CONTEXT = 201, NOT_FOUND = 500,
              ILLEGAL_ADDRESS = 700, CAPTURING = 900 };

using Graph = std::vector<std::function<void()>>;

// Work runs as late as possible, so that a missing wait gives a wrong result.
struct Stream {
    std::deque<std::function<void()>> pending;
    size_t finished_count = 0;
    // Not null during a capture.
    Graph* capture = nullptr;

    size_t count_enqueued() const { return finished_count + pending.size(); }
};

struct Event {
    Stream* stream = nullptr;
    size_t enqueued_count = 0;
};

struct Module {
    int file;
    void* library;
};

namespace {

std::recursive_mutex mutex;
thread_local bool has_context;
std::map<char*, size_t> allocations;
std::map<const Kernel*, unsigned> shared_limits;
size_t allocated;
long replays;

long setting(const char* name, long usual) { return getenv(name) ? atol(getenv(name)) : usual; }
size_t memory() { return setting("SHIM_MEMORY", 16'384) << 20; }
Status health() { return replays > setting("SHIM_GRAPHS", replays) ? ILLEGAL_ADDRESS : SUCCESS; }
int max_shared_bytes() {
    long capability = setting("SHIM_CAPABILITY", 90);
    return (capability == 90 ? 227 : capability >= 80 ? 99 : 64) << 10;
}
size_t pages(size_t bytes) { return (bytes + 4095) / 4096 * 4096; }

Status run_until(Stream* stream, size_t count) {
    if (stream->capture) return CAPTURING;
    for (; stream->finished_count < count; stream->finished_count++) {
        stream->pending.front()();
        stream->pending.pop_front();
    }
    return health();
}

}  // namespace

#define CALL(name, ...)                   \
    EXPORT Status name(__VA_ARGS__) {     \
        std::lock_guard lock(mutex);      \
        if (!has_context) return NO_CONTEXT;
#define END return SUCCESS; }

void enqueue(Stream* stream, std::function<void()> work) {
    std::lock_guard lock(mutex);
    if (stream->capture) stream->capture->push_back(work);
    else stream->pending.push_back(work);
}

EXPORT Status cuInit(unsigned flags) { return flags ? INVALID_VALUE : Status(setting("SHIM_INIT_STATUS", SUCCESS)); }
EXPORT Status cuDriverGetVersion(int* version) { return *version = setting("SHIM_DRIVER", 13'000), SUCCESS; }
EXPORT Status cuGetErrorString(Status, const char** text) { return *text = "the shim refuses", SUCCESS; }
EXPORT Status cuDeviceGetCount(int* count) { return *count = 2, SUCCESS; }
EXPORT Status cuDeviceGet(int* device, int index) { return *device = index, SUCCESS; }
EXPORT Status cuDeviceGetName(char* name, int, int) { return strcpy(name, "CPU shim"), SUCCESS; }
EXPORT Status cuDeviceGetUuid_v2(long* uuid, int device) { return uuid[0] = setting("SHIM_UUID", 0), uuid[1] = device, SUCCESS; }
EXPORT Status cuDeviceTotalMem_v2(size_t* bytes, int) { return *bytes = memory(), SUCCESS; }
EXPORT Status cuDevicePrimaryCtxRetain(void** context, int) { return *context = &mutex, SUCCESS; }
EXPORT Status cuCtxSetCurrent(void* context) { return has_context = context == &mutex, SUCCESS; }

// With six processors, small tests meet both sizes of tile, and sliced products.
EXPORT Status cuDeviceGetAttribute(int* value, int attribute, int) {
    int capability = setting("SHIM_CAPABILITY", 90);
    *value = attribute == 75 ? capability / 10 : attribute == 76 ? capability % 10 : attribute == 16 ? 6 : -1;
    if (attribute == 97) *value = max_shared_bytes();
    return *value < 0 ? INVALID_VALUE : SUCCESS;
}

CALL(cuMemGetInfo_v2, size_t* free, size_t* total) *total = memory(), *free = memory() - allocated; END

// The memory holds NaN, and ends at a page that must not be touched.
CALL(cuMemAlloc_v2, char** address, size_t bytes)
    if (bytes == 0) return INVALID_VALUE;
    if (bytes > memory() - allocated) return OUT_OF_MEMORY;
    bytes = (bytes + 15) / 16 * 16;
    auto start = (char*)mmap(nullptr, pages(bytes) + 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(start, pages(bytes), PROT_READ | PROT_WRITE);
    *address = start + pages(bytes) - bytes;
    memset(*address, 0xff, bytes < 4096 ? bytes : 4096);
    allocations[*address] = bytes, allocated += bytes;
END

// The addresses are never used again, so that work which still names them crashes.
CALL(cuMemFree_v2, char* address)
    auto freed = allocations.extract(address);
    if (!freed) return INVALID_VALUE;
    size_t bytes = freed.mapped();
    mmap(address + bytes - pages(bytes), pages(bytes), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
    allocated -= bytes;
END

CALL(cuMemAllocHost_v2, void** address, size_t bytes) *address = malloc(bytes); END
CALL(cuMemFreeHost, void* address) free(address); END

// Fresh pages are zeros already, and large scratch that is never used should stay untouched.
CALL(cuMemsetD8Async, char* to, unsigned char value, size_t bytes, Stream* stream)
    enqueue(stream, [=] { memset(to, value, value == 0 && allocations.count(to) && bytes > 4096 ? 4096 : bytes); });
END

// As from pinned memory, which is read only when the copy's turn comes.
CALL(cuMemcpyHtoDAsync_v2, char* to, const void* from, size_t bytes, Stream* stream)
    enqueue(stream, [=] { memcpy(to, from, bytes); });
END

CALL(cuMemcpyDtoHAsync_v2, void* to, const char* from, size_t bytes, Stream* stream)
    enqueue(stream, [=] { memcpy(to, from, bytes); });
    if (setting("SHIM_CORRUPT", 0)) enqueue(stream, [=] { for (size_t i = 0; i < bytes / 4; i += 2) ((float*)to)[i] *= 1.25f; });
END

CALL(cuStreamCreate, Stream** stream, unsigned) *stream = new Stream; END
CALL(cuStreamDestroy_v2, Stream* stream) delete stream; END
CALL(cuEventCreate, Event** event, unsigned) *event = new Event; END
CALL(cuEventDestroy_v2, Event* event) delete event; END
CALL(cuEventRecord, Event* event, Stream* stream) *event = {stream, stream->count_enqueued()}; END
CALL(cuStreamSynchronize, Stream* stream) return run_until(stream, stream->count_enqueued()); }
CALL(cuEventSynchronize, Event* event) return event->stream ? run_until(event->stream, event->enqueued_count) : SUCCESS; }

CALL(cuStreamBeginCapture_v2, Stream* stream, int)
    if (stream->capture) return CAPTURING;
    stream->capture = new Graph;
END

CALL(cuStreamEndCapture, Stream* stream, Graph** graph)
    if (!stream->capture) return INVALID_VALUE;
    *graph = std::exchange(stream->capture, nullptr);
END

CALL(cuGraphInstantiateWithFlags, Graph** instance, Graph* graph, unsigned long) *instance = new Graph(*graph); END
CALL(cuGraphDestroy, Graph* graph) delete graph; END
CALL(cuGraphExecDestroy, Graph* instance) delete instance; END
CALL(cuGraphLaunch, Graph* instance, Stream* stream)
    enqueue(stream, [graph = *instance] {
        replays++;
        for (auto& work : graph) work();
    });
END

CALL(cuModuleLoadData, Module** module, const char* code)
    size_t length;
    memcpy(&length, code, sizeof length);
    int file = memfd_create("module", MFD_CLOEXEC);
    if (write(file, code + sizeof length, length) != ssize_t(length)) return INVALID_VALUE;
    *module = new Module{file, dlopen(("/proc/self/fd/" + std::to_string(file)).c_str(), RTLD_NOW)};
    if (!(*module)->library) refuse(dlerror());
END

CALL(cuModuleUnload, Module* module) dlclose(module->library), close(module->file), delete module; END

CALL(cuModuleGetFunction, const Kernel** kernel, Module* module, const char* name)
    *kernel = (const Kernel*)dlsym(module->library, (std::string("shim_") + name).c_str());
    if (!*kernel) return NOT_FOUND;
END

CALL(cuModuleGetGlobal_v2, void** address, size_t*, Module* module, const char* name)
    *address = dlsym(module->library, name);
    if (!*address) return NOT_FOUND;
END

CALL(cuMemcpyDtoH_v2, void* to, const void* from, size_t bytes) memcpy(to, from, bytes); END

CALL(cuFuncSetAttribute, const Kernel* kernel, int attribute, int value)
    constexpr int MAX_DYNAMIC_SHARED_SIZE_BYTES = 8;
    if (attribute != MAX_DYNAMIC_SHARED_SIZE_BYTES || value > max_shared_bytes()) return INVALID_VALUE;
    shared_limits[kernel] = value;
END

struct LaunchConfig {
    Dimensions grid, block;
    unsigned shared_bytes;
    Stream* stream;
    const int* attributes;
    unsigned attribute_count;
};

CALL(cuLaunchKernelEx, const LaunchConfig* config, const Kernel* kernel, void** pointers, void** extra)
    auto [grid, block, shared_bytes, stream, attributes, attribute_count] = *config;
    bool is_buffer = !pointers && extra[0] == (void*)1 && extra[2] == (void*)2 && !extra[4];
    bool is_grid = grid.x > 0 && grid.y > 0 && grid.z > 0 && grid.x < 1u << 31 && grid.y < 1 << 16 && grid.z < 1 << 16;
    bool is_block = block.x == kernel->threads && block.y * block.z == 1;
    bool fits_shared = shared_bytes <= (shared_limits.count(kernel) ? shared_limits[kernel] : 48 << 10);
    if (!is_buffer || !is_grid || !is_block || !fits_shared || attribute_count != 0 || *(size_t*)extra[3] != kernel->argument_bytes)
        return fprintf(stderr, "shim: the launch does not fit %s\n", kernel->name), INVALID_VALUE;
    enqueue(stream, [kernel, config = *config, arguments = std::string((char*)extra[1], kernel->argument_bytes)] {
        run_grid(*kernel, config.grid, config.shared_bytes, arguments.data());
    });
END
