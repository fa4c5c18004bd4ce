// What generated CUDA needs. It includes no header, so NVRTC compiles it as it stands.

// PTX intrinsics. The emulator has its own.
#ifndef MESHFOLD_EMULATOR
INLINE f32 half_to_float(u16 bits) { f32 x; asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits)); return x; }
INLINE u16 float_to_half(f32 x) { u16 bits; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); return bits; }

template <int bytes> INLINE void start_copy(void* to, const void* from) {
  const u32 address = u32(__cvta_generic_to_shared(to));
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(address), "l"(from), "n"(bytes) : "memory");
}
INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
INLINE void wait_for_copies() { asm volatile("cp.async.wait_group 0;" ::: "memory"); }

#define MULTIPLY_TILE(type)                                                                            \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                          \
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                       \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                            \
               : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[0]), "r"(right[1]))
INLINE void multiply_halves(f32* sums, const u32* left, const u32* right) { MULTIPLY_TILE("f16"); }
INLINE void multiply_bfloats(f32* sums, const u32* left, const u32* right) { MULTIPLY_TILE("bf16"); }
#endif

INLINE f64 infinity() { return __longlong_as_double(0x7ff0000000000000LL); }
INLINE f64 not_a_number() { return __longlong_as_double(0x7ff8000000000000LL); }

// NaN wins, as in PyTorch.
template <class T> INLINE T max(T a, T b) { return b > a || b != b ? b : a; }
template <class T> INLINE T min(T a, T b) { return b < a || b != b ? b : a; }
template <class T> INLINE T abs(T x) { return x < 0 ? -x : x == 0 ? T(0) : x; }
template <class T> INLINE T select(bool condition, T a, T b) { return condition ? a : b; }
template <class T> INLINE T chain(T a, T b) { return a == 0 || b == 0 ? T(0) : a * b; }
INLINE i64 ceil_log2(i64 count) { return count > 1 ? 64 - __clzll(count - 1) : 0; }

// Storage<S> converts between the type S in memory and the type that a kernel computes in.
template <class S, class W = S> struct Widening {
  using Wide = W;
  INLINE W decode(S raw) { return W(raw); }
  INLINE S encode(W x) { return S(x); }
};
template <class S> struct Storage : Widening<S> {};
template <> struct Storage<u8> : Widening<u8, i32> {};
template <> struct Storage<i8> : Widening<i8, i32> {};
template <> struct Storage<i16> : Widening<i16, i32> {};
template <> struct Storage<f16> {
  using Wide = f32;
  INLINE f32 decode(f16 raw) { return half_to_float(raw.bits); }
  INLINE f16 encode(f32 x) { return {float_to_half(x)}; }
};
template <> struct Storage<bf16> {
  using Wide = f32;
  INLINE f32 decode(bf16 raw) { return __uint_as_float(u32(raw.bits) << 16); }
  INLINE bf16 encode(f32 x) {
    const u32 bits = __float_as_uint(x);
    return {u16(x != x ? 0x7fc0u : (bits + 0x7fffu + (bits >> 16 & 1u)) >> 16)};
  }
};
template <class S> using Wide = typename Storage<S>::Wide;
template <class S> INLINE Wide<S> round_to(Wide<S> x) { return Storage<S>::decode(Storage<S>::encode(x)); }

template <class S> INLINE Wide<S> load(const S* at) { return Storage<S>::decode(*at); }
template <class S> INLINE void store(S* at, Wide<S> x) { *at = Storage<S>::encode(x); }
// Another block wrote this, so it must not come from this processor's cache.
template <class T> INLINE T load_fresh(const T* at) { return *static_cast<const volatile T*>(at); }

// A vector is a few neighbouring elements of one thread. Aligned ones move in one instruction.
#define EACH_LANE _Pragma("unroll") for (int lane = 0; lane < LANES; ++lane)
template <class T> struct Vector { T at[LANES]; };
template <class S> struct alignas(sizeof(S) * LANES < 16 ? sizeof(S) * LANES : 16) Packed { S at[LANES]; };
template <class S> INLINE bool is_packed(const S* at, i64 stride, i64 count) {
  return stride == 1 && count == LANES && u64(at) % alignof(Packed<S>) == 0;
}

// Only the first `count` lanes touch memory; the others load as zero.
template <class S> INLINE Vector<Wide<S>> load(const S* at, i64 stride, i64 count) {
  Vector<Wide<S>> x{};
  if (is_packed(at, stride, count)) {
    const Packed<S> raw = *reinterpret_cast<const Packed<S>*>(at);
    EACH_LANE x.at[lane] = Storage<S>::decode(raw.at[lane]);
  } else {
    EACH_LANE if (lane < count) x.at[lane] = load(at + lane * stride);
  }
  return x;
}

template <class S> INLINE void store(S* at, Vector<Wide<S>> x, i64 stride, i64 count) {
  if (is_packed(at, stride, count)) {
    Packed<S> raw;
    EACH_LANE raw.at[lane] = Storage<S>::encode(x.at[lane]);
    *reinterpret_cast<Packed<S>*>(at) = raw;
  } else {
    EACH_LANE if (lane < count) store(at + lane * stride, x.at[lane]);
  }
}

template <class T> INLINE void copy_async(T* to, i64 offset, const T* from, i64 source) {
  start_copy<sizeof(T)>(to + offset, from + source);
}

// Two factors share a register.
template <class S> INLINE u32 pair(f32 low, f32 high) {
  return Storage<S>::encode(low).bits | u32(Storage<S>::encode(high).bits) << 16;
}

template <class T> INLINE T shuffle_down(T x, i64 lanes) { return __shfl_down_sync(0xffffffffu, x, unsigned(lanes)); }
template <class T> INLINE T shuffle_first(T x) { return __shfl_sync(0xffffffffu, x, 0); }

INLINE bool is_first_thread() { return threadIdx.x == 0 && threadIdx.y == 0 && threadIdx.z == 0; }

// Whether this block is the last of `blocks` to come here. It then sees what the others wrote before they did,
// and leaves the semaphore at zero.
INLINE bool arrive(i32* semaphore, i64 blocks) {
  __threadfence();
  __syncthreads();
  const bool last = is_first_thread() && atomicAdd(reinterpret_cast<u32*>(semaphore), 1u) == blocks - 1;
  if (last) atomicExch(reinterpret_cast<u32*>(semaphore), 0u);
  __threadfence();
  return __syncthreads_or(last);
}

// A barrier for `blocks` resident blocks. Together they add 2^31, which flips the semaphore's top bit and leaves
// the others at zero, so it serves the next barrier and the next launch as it is.
INLINE void synchronize_grid(i32* semaphore, i64 blocks, i64 member) {
  __threadfence();
  __syncthreads();
  if (is_first_thread()) {
    u32* const count = reinterpret_cast<u32*>(semaphore);
    const u32 before = atomicAdd(count, member == 0 ? 0x80000000u - u32(blocks - 1) : 1u);
    while (((before ^ load_fresh(count)) >> 31) == 0) __nanosleep(32);
    __threadfence();
  }
  __syncthreads();
}
