// A block's threads as fibers on one CPU thread.
//
// A warp runs as far as it can before the next one starts, so a missing barrier gives a wrong answer every time. Every
// other block takes its warps and lanes in the opposite order.
#pragma once

#include <setjmp.h>
#include <ucontext.h>

#include <array>
#include <cstring>
#include <functional>
#include <memory>
#include <string>
#include <vector>

struct Index {
    unsigned x;
};
static Index threadIdx, blockIdx;

namespace threads {

constexpr unsigned LANES = 32;
constexpr size_t STACK_BYTES = 64 << 10;

enum class Stop { Done, Barrier, Shuffle, MatrixLoad, MatrixProduct };

struct Fiber {
    jmp_buf context;
    std::unique_ptr<char[]> stack{new char[STACK_BYTES]};
    Stop stop = Stop::Done;
    // A lane can be one exchange ahead of the others, so exchanges alternate between two sets of slots.
    unsigned exchanges = 0;
};

// What a lane offers to the others.
using Slot = std::array<uint32_t, 6>;

static std::vector<std::unique_ptr<Fiber>> fibers;
static jmp_buf scheduler;
static std::function<void()> kernel;
static std::string failure;
static Slot slots[2][LANES];

static void stop_at(Stop stop) {
    Fiber& fiber = *fibers[threadIdx.x];
    fiber.stop = stop;
    if (_setjmp(fiber.context) == 0) _longjmp(scheduler, 1);
}

[[noreturn]] static void fail(const char* problem) {
    failure = "thread " + std::to_string(threadIdx.x) + " of block " + std::to_string(blockIdx.x) + " " + problem;
    _longjmp(scheduler, 1);
}

// Gives what every lane of this warp offered.
static const Slot* exchange(Stop instruction, const Slot& own) {
    Slot* all = slots[fibers[threadIdx.x]->exchanges++ % 2];
    all[threadIdx.x % LANES] = own;
    stop_at(instruction);
    return all;
}

// Only a fiber's start goes through ucontext, whose every switch is a system call.
[[gnu::noinline]] static void add_fiber() {
    threadIdx.x = fibers.size();
    fibers.push_back(std::make_unique<Fiber>());
    ucontext_t start;
    getcontext(&start);
    start.uc_stack.ss_sp = fibers.back()->stack.get();
    start.uc_stack.ss_size = STACK_BYTES;
    makecontext(&start, [] {
        for (;;) {
            stop_at(Stop::Done);
            kernel();
        }
    }, 0);
    if (_setjmp(scheduler) == 0) setcontext(&start);
}

[[gnu::noinline]] static Stop resume(unsigned thread) {
    threadIdx.x = thread;
    if (_setjmp(scheduler) == 0) _longjmp(fibers[threadIdx.x]->context, 1);
    return fibers[threadIdx.x]->stop;
}

static unsigned in_turn(unsigned index, unsigned count) { return blockIdx.x % 2 == 0 ? index : count - 1 - index; }

// Runs a warp to its next barrier, or to its end.
static Stop run_warp(unsigned warp) {
    for (;;) {
        const Stop stop = resume(warp * LANES + in_turn(0, LANES));
        for (unsigned lane = 1; lane < LANES && failure.empty(); lane++) {
            if (resume(warp * LANES + in_turn(lane, LANES)) != stop && failure.empty()) {
                failure = "the lanes of a warp do not reach the same instruction";
            }
        }
        if (stop == Stop::Done || stop == Stop::Barrier || !failure.empty()) return stop;
    }
}

// Sets `failure` if the block does not run to its end.
static void run_block(unsigned count) {
    while (fibers.size() < count) add_fiber();
    for (const auto& fiber : fibers) fiber->exchanges = 0;
    const unsigned warps = count / LANES;
    for (Stop stop = Stop::Barrier; stop == Stop::Barrier && failure.empty();) {
        stop = run_warp(in_turn(0, warps));
        for (unsigned warp = 1; warp < warps && failure.empty(); warp++) {
            if (run_warp(in_turn(warp, warps)) != stop && failure.empty()) failure = "not every warp reaches a barrier";
        }
    }
    // They are stuck in the middle of the kernel.
    if (!failure.empty()) fibers.clear();
}

}  // namespace threads
