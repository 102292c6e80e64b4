// Enough of CUDA to run generated kernels on the CPU. A block's threads are coroutines that take
// turns from one barrier or shuffle to the next.
#include <ucontext.h>
#define __device__
#define __global__
#define __shared__ static
#define __launch_bounds__(threads)
extern "C" {
float floorf(float), ceilf(float), sqrtf(float), expf(float), logf(float), sinf(float), cosf(float);
float rintf(float), fmodf(float, float), expm1f(float), log1pf(float), atanf(float);
float tanhf(float), erff(float), erfcf(float), fabsf(float), powf(float, float);
float fmaxf(float, float), fmaf(float, float, float);
}
struct Half { _Float16 value; };
inline float widen(Half x) { return x.value; }
inline Half narrow(float x) { return {(_Float16)x}; }
inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }

const int THREADS = 256;
static struct { unsigned x; } threadIdx, blockIdx;
static ucontext_t scheduler, threads[THREADS];
static char stacks[THREADS][1 << 14];
static bool is_done[THREADS];
static int shuffles[THREADS];

static void __syncthreads() { swapcontext(&threads[threadIdx.x], &scheduler); }
template <class T> static T __shfl_sync(unsigned, T value, int lane) {
    static T offered[2][THREADS];  // Two, since a thread may be one shuffle ahead.
    T *now = offered[shuffles[threadIdx.x]++ % 2];
    now[threadIdx.x] = value;
    __syncthreads();
    return now[threadIdx.x / 32 * 32 + lane];
}
template <class T> static T __shfl_xor_sync(unsigned lanes, T value, int far) {
    return __shfl_sync(lanes, value, threadIdx.x % 32 ^ far);
}

static void (*body)();
static long long *words;
static void run_thread() { body(); is_done[threadIdx.x] = true; }

static void launch(void (*kernel)(), long long *arguments, int blocks, bool cooperates) {
    body = kernel, words = arguments;
    for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) {
        for (threadIdx.x = 0; threadIdx.x < THREADS; threadIdx.x++) {
            if (!cooperates) { kernel(); continue; }
            ucontext_t &thread = threads[threadIdx.x];
            getcontext(&thread);
            thread.uc_stack = {stacks[threadIdx.x], 0, sizeof stacks[0]};
            thread.uc_link = &scheduler;
            makecontext(&thread, run_thread, 0);
            is_done[threadIdx.x] = false, shuffles[threadIdx.x] = 0;
        }
        for (bool is_busy = cooperates; is_busy;) {
            is_busy = false;
            for (threadIdx.x = 0; threadIdx.x < THREADS; threadIdx.x++)
                if (!is_done[threadIdx.x])
                    swapcontext(&scheduler, &threads[threadIdx.x]), is_busy = true;
        }
    }
}
