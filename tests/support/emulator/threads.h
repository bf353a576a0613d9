// Enough of CUDA to run a kernel on the CPU. Each thread of a block is a coroutine, which yields at barriers.
#include <math.h>
#include <setjmp.h>
#include <string.h>
#include <ucontext.h>

#define __device__
#define __global__
#define __shared__
#define __forceinline__ inline
#define __launch_bounds__(threads)

static struct { unsigned x, y, z; } threadIdx, blockIdx, gridDim;

// A thread's copies that have not landed, oldest first.
struct Copy { void* target; const void* source; unsigned group; };
static struct {
    Copy items[512];
    unsigned first, stop;
    bool empty() { return first == stop; }
    Copy& front() { return items[first % 512]; }
    void pop_front() { first++; }
    void push_back(Copy copy) { items[stop++ % 512] = copy; }
} copies[1024];
static unsigned groups[1024];

constexpr unsigned BLOCK = 32;  // a barrier's number, after those of the warps
static unsigned threads, running, arrived[BLOCK + 1], rounds[BLOCK + 1];
static ucontext_t contexts[1024];
static jmp_buf scheduler, places[1024];
static char stacks[1024][1 << 16];
static void (*body)();
static enum { NEW, WAITING, ENDED } states[1024];

static void meet(unsigned barrier) {
    const unsigned round = rounds[barrier];
    if (++arrived[barrier] == (barrier == BLOCK ? threads : 32)) arrived[barrier] = 0, rounds[barrier]++;
    while (rounds[barrier] == round) {
        if (!_setjmp(places[threadIdx.x])) _longjmp(scheduler, 1);
    }
}

static void __syncthreads() { meet(BLOCK); }
static unsigned atomicAdd(unsigned* place, unsigned value) { return (*place += value) - value; }
static int __clz(unsigned value) { return value ? __builtin_clz(value) : 32; }
static int __dp4a(int a, int b, int sum) {
    for (int shift = 0; shift < 32; shift += 8) sum += (signed char)(a >> shift) * (signed char)(b >> shift);
    return sum;
}

static void start_thread() {
    body();
    states[threadIdx.x] = ENDED, running--;
    _longjmp(scheduler, 1);
}

static void resume_thread() {
    if (states[threadIdx.x] == ENDED || _setjmp(scheduler)) return;
    if (states[threadIdx.x] == WAITING) _longjmp(places[threadIdx.x], 1);
    states[threadIdx.x] = WAITING;
    setcontext(&contexts[threadIdx.x]);
}

// The caller has set the CPU to flush subnormals.
static void run_grid(void (*kernel)(), unsigned blocks, unsigned block_threads) {
    body = kernel, threads = block_threads, gridDim = {blocks, 1, 1};
    for (blockIdx = {}; blockIdx.x < blocks; blockIdx.x++) {
        for (unsigned thread = 0; thread < threads; thread++) {
            getcontext(&contexts[thread]);
            contexts[thread].uc_stack = {stacks[thread], 0, sizeof stacks[thread]};
            makecontext(&contexts[thread], start_thread, 0);
            states[thread] = NEW, copies[thread].first = copies[thread].stop;
        }
        for (running = threads; running;) {
            for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++) resume_thread();
        }
    }
}
