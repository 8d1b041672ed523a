// Several independent tasks in one launch, such as one matmul for each of Muon's matrices. `launch.rs` builds it.
#pragma once
#include "common.cuh"

constexpr int MAX_TASKS = 64;
// Every driver accepts this many bytes of kernel parameters.
constexpr int BATCH_BYTES = 4096;

// A block's task, and its index among that task's blocks.
template <class Task> struct Assignment {
    const Task& task;
    int block, block_count;
};

template <class Task> struct Batch {
    // Task `i` has the blocks from `block_ends[i - 1]` up to `block_ends[i]`.
    int block_ends[MAX_TASKS];
    alignas(8) char tasks[BATCH_BYTES - sizeof(int) * MAX_TASKS];

    DEVICE Assignment<Task> get_assignment() const {
        int index = 0, first_block = 0;
        while (int(blockIdx.x) >= block_ends[index]) first_block = block_ends[index++];
        return {((const Task*)tasks)[index], int(blockIdx.x) - first_block, block_ends[index] - first_block};
    }
};

// Without the qualifier, indexing a parameter would copy it to local memory.
#define BATCH(Task) const __grid_constant__ Batch<Task> batch
