// Gives CUDA's threads, barriers, shuffles, atomics and shared memory their meaning on one CPU thread.
//
// Each CUDA thread is a fiber that runs until it has to wait. Blocks, and the threads in a block, take turns in
// seeded random order. Memory is always coherent, so a missing fence goes unnoticed; a missing barrier does not.
#undef _FORTIFY_SOURCE  // it forbids a jump to another stack
#include <math.h>
#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

struct Index { unsigned x, y, z; };
static Index threadIdx, blockIdx;
unsigned char (*current_shared_memory)[];

namespace emulator {
constexpr int WARP = 32, POISON = 0xff, GUARD_BYTES = 256, STACK_BYTES = 1 << 17, MOST_COPIES = 1 << 12;
constexpr int RESIDENT_BLOCKS = 3;  // unless the launch is cooperative

struct Barrier { int arrived, passed, votes, result; };
struct Warp { Barrier barrier; unsigned char lanes[WARP][32]; };
struct Copy { void* to; const void* from; int bytes, batch; };
struct Block;
struct Thread {
  jmp_buf context;
  Block* block;
  int number, copies, batches;
  bool finished;
  Copy* pending;
  void* stack;
};
struct Block { Index index; bool active; int running; Barrier barrier; Warp* warps; Thread* threads; unsigned char* shared; };

static jmp_buf scheduler;
static Thread* current;
static Index block_shape;
static int block_size;
static bool progressed;
static const char* failure;
static void (*run_kernel)();
static unsigned long long random_state;

static void yield() { if (!_setjmp(current->context)) _longjmp(scheduler, 1); }
static void fail(const char* why) { failure = why; yield(); }

static int wait_at(Barrier& barrier, int threads, int vote = 0) {
  const int passed = barrier.passed;
  progressed = true;
  barrier.votes |= vote;
  if (++barrier.arrived == threads) barrier = {0, passed + 1, 0, barrier.votes};
  // The last thread yields too, or it would always be the first to go on.
  do yield(); while (barrier.passed == passed);
  progressed = true;
  return barrier.result;
}

// Every lane of the warp shows `own`, and computes its result from what all have shown.
template <class T, class Read> auto in_warp(const T& own, Read read) {
  static_assert(sizeof own <= sizeof Warp::lanes[0], "");
  Warp& warp = current->block->warps[current->number / WARP];
  const int lane = current->number % WARP;
  memcpy(warp.lanes[lane], &own, sizeof own);
  wait_at(warp.barrier, WARP);
  const auto result = read(lane, [&](int other) { T x; memcpy(&x, warp.lanes[other], sizeof x); return x; });
  wait_at(warp.barrier, WARP);
  return result;
}

static unsigned long long draw(unsigned long long count) {
  random_state = random_state * 6364136223846793005ULL + 1442695040888963407ULL;
  return (random_state >> 33) % count;
}

static void shuffle(long long* order, long long count) {
  for (long long n = 0; n < count; ++n) {
    const long long other = draw(n + 1);
    order[n] = order[other];
    order[other] = n;
  }
}

static Index unflattened(long long n, Index shape) {
  return {unsigned(n % shape.x), unsigned(n / shape.x % shape.y), unsigned(n / shape.x / shape.y)};
}

// A fiber serves one thread of each block that comes to its place.
static void fiber() {
  for (;;) {
    yield();
    run_kernel();
    if (current->copies) failure = "a thread ended without waiting for its asynchronous copies";
    current->finished = progressed = true;
    --current->block->running;
  }
}

__attribute__((noinline)) static void start_fiber(Thread& thread) {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = thread.stack = malloc(STACK_BYTES);
  context.uc_stack.ss_size = STACK_BYTES;
  makecontext(&context, fiber, 0);
  current = &thread;
  if (!_setjmp(scheduler)) setcontext(&context);
}

__attribute__((noinline)) static void resume(Thread& thread) {
  current = &thread;
  threadIdx = unflattened(thread.number, block_shape);
  blockIdx = thread.block->index;
  current_shared_memory = reinterpret_cast<unsigned char (*)[]>(thread.block->shared);
  if (!_setjmp(scheduler)) _longjmp(thread.context, 1);
}

template <class T> T* zeroed(long long count) { return static_cast<T*>(calloc(count, sizeof(T))); }

// Gives what went wrong, or null.
static const char* run(Index grid, Index block, int shared_bytes, bool cooperative, unsigned long long seed) {
  const long long blocks = 1LL * grid.x * grid.y * grid.z;
  const int places = cooperative || blocks < RESIDENT_BLOCKS ? blocks : RESIDENT_BLOCKS;
  block_shape = block, block_size = block.x * block.y * block.z, random_state = seed, failure = nullptr;
  long long *queue = zeroed<long long>(blocks), *turns = zeroed<long long>(block_size), started = 0, ended = 0;
  shuffle(queue, blocks);
  Block* resident = zeroed<Block>(places);
  for (Block* b = resident; b < resident + places; ++b) {
    b->warps = zeroed<Warp>((block_size + WARP - 1) / WARP), b->threads = zeroed<Thread>(block_size);
    b->shared = zeroed<unsigned char>(shared_bytes + GUARD_BYTES);
    for (int n = 0; n < block_size; ++n) b->threads[n].block = b, b->threads[n].number = n, start_fiber(b->threads[n]);
  }
  while (ended < blocks && !failure) {
    progressed = false;
    for (int n = 0, first = draw(places); n < places && !failure; ++n) {
      Block& b = resident[(first + n) % places];
      if (!b.active && started < blocks) {
        b.index = unflattened(queue[started++], grid), b.active = true, b.running = block_size;
        memset(b.shared, POISON, shared_bytes + GUARD_BYTES);
        for (int t = 0; t < block_size; ++t) b.threads[t].finished = false;
      }
      // A turn lasts for a random number of steps, so that blocks drift far apart.
      for (int steps = 1 << draw(9); b.active && steps && !failure; --steps) {
        const bool before = progressed;
        progressed = false;
        shuffle(turns, block_size);
        for (int t = 0; t < block_size && !failure; ++t)
          if (!b.threads[turns[t]].finished) resume(b.threads[turns[t]]);
        steps = progressed ? steps : 1, progressed |= before;
        if (b.running) continue;
        b.active = false, ++ended;
        for (int at = 0; at < GUARD_BYTES; ++at)
          if (b.shared[shared_bytes + at] != POISON) failure = "a thread wrote beyond the shared memory";
      }
    }
    if (!progressed && !failure) failure = "deadlock: every thread that has not ended waits for another";
  }
  for (Block* b = resident; b < resident + places; ++b) {
    for (int n = 0; n < block_size; ++n) free(b->threads[n].stack), free(b->threads[n].pending);
    free(b->warps), free(b->threads), free(b->shared);
  }
  free(resident), free(queue), free(turns);
  return failure;
}

// Arguments come as for cuLaunchKernel: a pointer to each.
template <class... Parameters> void call(void (*kernel)(Parameters...), void** arguments) {
  struct Call { Call(void (*kernel)(Parameters...), Parameters... values) { kernel(values...); } };
  Call{kernel, *static_cast<Parameters*>(*arguments++)...};
}

template <class To, class From> To bits(From x) { To y; memcpy(&y, &x, sizeof y); return y; }
}  // namespace emulator

#define MESHFOLD_EMULATOR
#define __device__
#define __global__
#define __shared__
#define __forceinline__ inline
#define __align__(bytes)
#define __launch_bounds__(threads, blocks)
#define shared_memory (*current_shared_memory)

static int __syncthreads_or(int vote) { return emulator::wait_at(emulator::current->block->barrier, emulator::block_size, vote); }
static void __syncthreads() { __syncthreads_or(0); }
static void __threadfence() {}
static void __nanosleep(unsigned) { emulator::yield(); }
static unsigned atomicAdd(unsigned* at, unsigned x) { emulator::progressed = true; return (*at += x) - x; }
static void atomicExch(unsigned* at, unsigned x) { *at = x; }
template <class T> T __shfl_sync(unsigned, T x, int source) {
  return emulator::in_warp(x, [=](int, auto of) { return of(source); });
}
template <class T> T __shfl_down_sync(unsigned, T x, unsigned lanes) {
  return emulator::in_warp(x, [=](int lane, auto of) { return lane + lanes < emulator::WARP ? of(lane + lanes) : x; });
}
static int __clzll(long long x) { return __builtin_clzll(x); }
static double __longlong_as_double(long long x) { return emulator::bits<double>(x); }
static float __uint_as_float(unsigned x) { return emulator::bits<float>(x); }
static unsigned __float_as_uint(float x) { return emulator::bits<unsigned>(x); }

// The PTX intrinsics of device.h.

static float half_to_float(unsigned short x) {
  const int exponent = x >> 10 & 31, fraction = x & 1023;
  const float size = exponent == 31 ? (fraction ? NAN : INFINITY)
                                    : ldexpf(fraction + (exponent ? 1024 : 0), (exponent ? exponent : 1) - 25);
  return x >> 15 ? -size : size;
}

static unsigned short float_to_half(float x) {
  const float size = fabsf(x);
  const int exponent = size < 0x1p-14f ? -14 : size < 65520 ? ilogbf(size) : 0;
  const int finite = (exponent + 14) * 1024 + int(nearbyintf(ldexpf(size < 65520 ? size : 0, 10 - exponent)));
  return (x != x ? 0x7fff : size < 65520 ? finite : 0x7c00) | (signbit(x) ? 0x8000 : 0);
}

static unsigned short float_to_bfloat(float x) {
  const unsigned bits = __float_as_uint(x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

static unsigned floats_to_halves(float low, float high) { return float_to_half(low) | unsigned(float_to_half(high)) << 16; }
static unsigned floats_to_bfloats(float low, float high) { return float_to_bfloat(low) | unsigned(float_to_bfloat(high)) << 16; }
static float max_or_nan(float a, float b) { return b > a || b != b ? b : a; }
static float min_or_nan(float a, float b) { return b < a || b != b ? b : a; }
static float quick_exp2(float x) { return x < -126 ? 0 : exp2f(x); }

static void require_aligned(const void* at, int bytes) {
  if (reinterpret_cast<unsigned long long>(at) % bytes) emulator::fail("a vector is not aligned");
}

// A copy happens only when it is waited for.
template <int bytes> void start_copy(void* to, const void* from) {
  emulator::Thread& thread = *emulator::current;
  require_aligned(to, bytes), require_aligned(from, bytes);
  if (!thread.pending) thread.pending = static_cast<emulator::Copy*>(malloc(emulator::MOST_COPIES * sizeof(emulator::Copy)));
  if (thread.copies == emulator::MOST_COPIES) memcpy(to, from, bytes);
  else thread.pending[thread.copies++] = {to, from, bytes, thread.batches};
}
static void commit_copies() { ++emulator::current->batches; }
template <int batches> void wait_for_all_but() {
  emulator::Thread& thread = *emulator::current;
  int done = 0;
  for (; done < thread.copies && thread.pending[done].batch < thread.batches - batches; ++done)
    memcpy(thread.pending[done].to, thread.pending[done].from, thread.pending[done].bytes);
  memmove(thread.pending, thread.pending + done, (thread.copies -= done) * sizeof(emulator::Copy));
}

// mma.m16n8k16, with the fragment layout of the PTX manual.
template <class Decode> void multiply_tile(float* sums, const unsigned* left, const unsigned* right, Decode decode) {
  struct Fragment { unsigned short left[8], right[4]; } own;
  memcpy(own.left, left, sizeof own.left), memcpy(own.right, right, sizeof own.right);
  emulator::in_warp(own, [=](int lane, auto of) {
    for (int n = 0; n < 4; ++n) {
      const int row = lane / 4 + n / 2 * 8, column = lane % 4 * 2 + n % 2;
      for (int k = 0; k < 16; ++k)
        sums[n] += decode(of(row % 8 * 4 + k % 8 / 2).left[k / 8 * 4 + row / 8 * 2 + k % 2]) *
                   decode(of(column * 4 + k % 8 / 2).right[k / 8 * 2 + k % 2]);
    }
    return 0;
  });
}
static void multiply_halves(float* sums, const unsigned* left, const unsigned* right) {
  multiply_tile(sums, left, right, half_to_float);
}
static void multiply_bfloats(float* sums, const unsigned* left, const unsigned* right) {
  multiply_tile(sums, left, right, [](unsigned short x) { return __uint_as_float(unsigned(x) << 16); });
}
