// Runs a grid one block at a time. Each warp goes as far as it can before the next one starts, and blocks take turns
// to run their threads backwards, so that a missing barrier gives a wrong result.
#include "threads.h"

#include <cstdio>
#include <cstdlib>
#include <cstring>

Dimensions threadIdx, blockIdx, gridDim;
alignas(1024) char dynamic_shared[227 << 10];
unsigned dynamic_shared_bytes;

// Saves the registers that a call must keep, and goes on from another stack. `swapcontext` would make a system call.
extern "C" void switch_stack(void** save, void* next);
asm(R"(
    .text
switch_stack:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi); mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    pop %rax; jmp *%rax
)");

namespace {

constexpr unsigned WARP = 32, MOST_THREADS = 1024;

struct Fiber {
    // Its odd length spreads the fibers over the cache.
    alignas(16) void* stack[8192 + 40];
    void* top;
    Stop stop;
} fibers[MOST_THREADS];

void* scheduler;
const Kernel* running;
const char* running_arguments;

void start() {
    running->run(running_arguments);
    meet(Stop::DONE);
}

// Returns whether the warp waits at a barrier, rather than being done.
bool run_warp(unsigned first, bool backwards) {
    for (;;) {
        Stop common = Stop::DONE;
        for (unsigned lane = 0; lane < WARP; lane++) {
            threadIdx = {first + (backwards ? WARP - 1 - lane : lane), 0, 0};
            Fiber& fiber = fibers[threadIdx.x];
            if (fiber.stop != Stop::DONE) switch_stack(&scheduler, fiber.top);
            if (lane > 0 && fiber.stop != common) refuse("the lanes of a warp do not all come to the same meeting");
            common = fiber.stop;
        }
        if (common != Stop::AT_WARP) return common == Stop::AT_BLOCK;
    }
}

void run_block(bool backwards) {
    unsigned warps = running->threads / WARP, waiting;
    running->prepare();
    memset(dynamic_shared, 0xff, dynamic_shared_bytes);
    for (unsigned thread = 0; thread < running->threads; thread++) {
        // Six registers and then where to go, placed so that `start` finds its stack aligned as after a call.
        void** top = fibers[thread].stack + sizeof(Fiber::stack) / sizeof(void*) - 8;
        top[6] = (void*)start;
        fibers[thread].top = top, fibers[thread].stop = Stop::AT_BLOCK;
    }
    do {
        waiting = 0;
        for (unsigned warp = 0; warp < warps; warp++) waiting += run_warp((backwards ? warps - 1 - warp : warp) * WARP, backwards);
        if (waiting % warps != 0) refuse("some warps end while others wait at a barrier");
    } while (waiting > 0);
}

}  // namespace

void meet(Stop stop) {
    fibers[threadIdx.x].stop = stop;
    switch_stack(&fibers[threadIdx.x].top, scheduler);
}

void refuse(const char* reason) {
    fprintf(stderr, "shim: %s (last kernel: %s)\n", reason, running ? running->name : "none");
    abort();
}

void run_grid(const Kernel& kernel, Dimensions grid, unsigned shared_bytes, const char* arguments) {
    static unsigned turn;
    running = &kernel, running_arguments = arguments, gridDim = grid, dynamic_shared_bytes = shared_bytes;
    unsigned long blocks = 1ul * grid.x * grid.y * grid.z, is_backwards = ++turn % 2;
    for (unsigned long count = 0; count < blocks; count++) {
        unsigned long block = is_backwards ? blocks - 1 - count : count;
        blockIdx = {unsigned(block % grid.x), unsigned(block / grid.x % grid.y), unsigned(block / grid.x / grid.y)};
        run_block((turn + count) % 2);
    }
}
