// Stands in for NCCL between the processes of one machine. The id is the name of a file that they all map.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>

#include "driver.h"

namespace {

constexpr int SUCCESS = 0, INVALID_ARGUMENT = 4, FLOAT_32 = 7, SUM = 0;
constexpr size_t MOST_RANKS = 8, PART = 4096;

struct Id {
    char name[128];
};

struct Shared {
    std::atomic<long> arrivals;
    float parts[MOST_RANKS][PART];
};

struct Peers {
    Shared* shared;
    int count, index;
    long meetings = 0;

    void meet() {
        for (shared->arrivals++, meetings++; shared->arrivals < meetings * count;) usleep(50);
    }
};

}  // namespace

EXPORT const char* ncclGetErrorString(int) { return "the shim refuses"; }

EXPORT int ncclGetUniqueId(Id* id) {
    int file = mkstemp(strcpy(id->name, "/tmp/shim-nccl-XXXXXX"));
    return ftruncate(file, sizeof(Shared)) || close(file) ? INVALID_ARGUMENT : SUCCESS;
}

EXPORT int ncclCommInitRank(Peers** peers, int count, Id id, int index) {
    int file = open(id.name, O_RDWR);
    if (file < 0) return INVALID_ARGUMENT;
    *peers = new Peers{(Shared*)mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0), count, index};
    (*peers)->meet();
    return close(file), unlink(id.name), SUCCESS;
}

EXPORT int ncclCommAbort(Peers* peers) { return munmap(peers->shared, sizeof(Shared)), delete peers, SUCCESS; }

EXPORT int ncclAllReduce(const float* from, float* to, size_t count, int type, int operation, Peers* peers, Stream* stream) {
    if (type != FLOAT_32 || operation != SUM) return INVALID_ARGUMENT;
    enqueue(stream, [=] {
        for (size_t first = 0; first < count; first += PART) {
            size_t length = std::min(PART, count - first);
            std::copy_n(from + first, length, peers->shared->parts[peers->index]);
            peers->meet();
            std::fill_n(to + first, length, 0);
            for (int rank = 0; rank < peers->count; rank++)
                for (size_t i = 0; i < length; i++) to[first + i] += peers->shared->parts[rank][i];
            peers->meet();
        }
    });
    return SUCCESS;
}
