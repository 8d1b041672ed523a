// What the shim's driver and its compiled kernels share: a GPU's threads, as fibers of one CPU thread.
#pragma once

#define EXPORT extern "C" __attribute__((visibility("default")))

struct Dimensions {
    unsigned x, y, z;
};

EXPORT Dimensions threadIdx, blockIdx, gridDim;

// It holds NaN at the start of each block.
EXPORT char dynamic_shared[];
EXPORT unsigned dynamic_shared_bytes;

enum class Stop { AT_WARP, AT_BLOCK, DONE };

// Returns once the rest of the warp, or of the block, has stopped for the same reason.
EXPORT void meet(Stop stop);

// Ends the process, with the name of the kernel.
EXPORT [[noreturn]] void refuse(const char* reason);

struct Kernel {
    const char* name;
    unsigned threads;
    unsigned long argument_bytes;
    void (*run)(const char* arguments);
    // Called before each block.
    void (*prepare)();
};

void run_grid(const Kernel& kernel, Dimensions grid, unsigned shared_bytes, const char* arguments);
