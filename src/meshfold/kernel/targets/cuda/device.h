// What generated CUDA needs. It includes no header, so NVRTC compiles it as it stands.

// PTX intrinsics. The emulator has its own.
#ifndef MESHFOLD_EMULATOR
INLINE f32 half_to_float(u16 bits) { f32 x; asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits)); return x; }
INLINE u32 floats_to_halves(f32 low, f32 high) {
  u32 bits; asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low)); return bits;
}
INLINE u32 floats_to_bfloats(f32 low, f32 high) {
  u32 bits; asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low)); return bits;
}
INLINE f32 max_or_nan(f32 a, f32 b) { f32 x; asm("max.NaN.f32 %0, %1, %2;" : "=f"(x) : "f"(a), "f"(b)); return x; }
INLINE f32 min_or_nan(f32 a, f32 b) { f32 x; asm("min.NaN.f32 %0, %1, %2;" : "=f"(x) : "f"(a), "f"(b)); return x; }
INLINE f32 quick_exp2(f32 x) { f32 y; asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x)); return y; }
INLINE void require_aligned(const void*, int) {}

template <int bytes> INLINE void start_copy(void* to, const void* from) {
  const u32 address = u32(__cvta_generic_to_shared(to));
  if constexpr (bytes == 16) asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(from) : "memory");
  else asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(address), "l"(from), "n"(bytes) : "memory");
}
INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int batches> INLINE void wait_for_all_but() { asm volatile("cp.async.wait_group %0;" ::"n"(batches) : "memory"); }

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
INLINE f32 max(f32 a, f32 b) { return max_or_nan(a, b); }
INLINE f32 min(f32 a, f32 b) { return min_or_nan(a, b); }
template <class T> INLINE T abs(T x) { return x < 0 ? -x : x == 0 ? T(0) : x; }
INLINE f32 abs(f32 x) { return ::fabsf(x); }
INLINE f32 quick_exp(f32 x) { return quick_exp2(x * 1.4426950408889634f); }
template <class T> INLINE T select(bool condition, T a, T b) { return condition ? a : b; }
template <class T> INLINE T chain(T a, T b) { return a == 0 || b == 0 ? T(0) : a * b; }
INLINE i32 ceil_log2(i64 count) { return count > 1 ? 64 - __clzll(count - 1) : 0; }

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
  INLINE f16 encode(f32 x) { return {u16(floats_to_halves(x, 0))}; }
};
template <> struct Storage<bf16> {
  using Wide = f32;
  INLINE f32 decode(bf16 raw) { return __uint_as_float(u32(raw.bits) << 16); }
  INLINE bf16 encode(f32 x) { return {u16(floats_to_bfloats(x, 0))}; }
};
template <class S> using Wide = typename Storage<S>::Wide;
template <class S> INLINE Wide<S> round_to(Wide<S> x) { return Storage<S>::decode(Storage<S>::encode(x)); }

template <class S> INLINE Wide<S> load(const S* at) { return Storage<S>::decode(*at); }
template <class S> INLINE void store(S* at, Wide<S> x) { *at = Storage<S>::encode(x); }
// Another block wrote this, so it must not come from this processor's cache.
template <class T> INLINE T load_fresh(const T* at) { return *static_cast<const volatile T*>(at); }

// Two 16-bit floats share a register.
INLINE u32 pair(const f16*, f32 low, f32 high) { return floats_to_halves(low, high); }
INLINE u32 pair(const bf16*, f32 low, f32 high) { return floats_to_bfloats(low, high); }
INLINE f32 of_pair(const f16*, u32 both, int which) { return half_to_float(u16(both >> 16 * which)); }
INLINE f32 of_pair(const bf16*, u32 both, int which) { return __uint_as_float(which ? both & 0xffff0000u : both << 16); }
template <class S> INLINE u32 pair(f32 low, f32 high) { return pair(static_cast<const S*>(nullptr), low, high); }

// A vector is a few neighbouring elements of one thread. Aligned ones move 16 bytes at a time.
#define EACH_LANE _Pragma("unroll") for (int lane = 0; lane < LANES; ++lane)
template <class T> struct Vector { T at[LANES]; };
template <class S> constexpr bool is_paired = sizeof(S) == 2 && LANES > 1;
template <> constexpr bool is_paired<i16> = false;
template <class T, int count> struct alignas(sizeof(T) * count < 16 ? sizeof(T) * count : 16) Run { T at[count]; };
template <class S, bool paired = is_paired<S>> struct Packing { using Type = Run<S, LANES>; };
template <class S> struct Packing<S, true> { using Type = Run<u32, (LANES + 1) / 2>; };
template <class S> using Packed = typename Packing<S>::Type;
template <class S> INLINE bool is_packed(const S* at, i64 stride, i64 count) {
  return stride == 1 && count == LANES && (ALIGNED || u64(at) % alignof(Packed<S>) == 0);
}
template <class Raw> INLINE Raw& at_once(const void* at) {
  require_aligned(at, alignof(Raw));
  return *static_cast<Raw*>(const_cast<void*>(at));
}

// Only the first `count` lanes touch memory; the others load as zero.
template <class S> INLINE Vector<Wide<S>> load(const S* at, i64 stride, i64 count) {
  Vector<Wide<S>> x{};
  if (is_packed(at, stride, count)) {
    const Packed<S> raw = at_once<Packed<S>>(at);
    EACH_LANE {
      if constexpr (is_paired<S>) x.at[lane] = of_pair(at, raw.at[lane / 2], lane % 2);
      else x.at[lane] = Storage<S>::decode(raw.at[lane]);
    }
  } else {
    EACH_LANE if (lane < count) x.at[lane] = load(at + lane * stride);
  }
  return x;
}

template <class S> INLINE void store(S* at, Vector<Wide<S>> x, i64 stride, i64 count) {
  if (is_packed(at, stride, count)) {
    Packed<S> raw;
    EACH_LANE {
      if constexpr (!is_paired<S>) raw.at[lane] = Storage<S>::encode(x.at[lane]);
      else if (lane % 2) raw.at[lane / 2] = pair(at, x.at[lane - 1], x.at[lane]);
    }
    at_once<Packed<S>>(at) = raw;
  } else {
    EACH_LANE if (lane < count) store(at + lane * stride, x.at[lane]);
  }
}

// Of one element, or of an aligned vector.
template <int count, class S> INLINE void copy_now(S* to, const S* from) {
  if constexpr (count == 1) *to = *from;
  else at_once<Packed<S>>(to) = at_once<Packed<S>>(from);
}

template <int count, class S> INLINE void copy_async(S* to, const S* from) {
  constexpr int bytes = count * sizeof(S) < 16 ? count * sizeof(S) : 16, each = bytes / sizeof(S);
  if constexpr (bytes < 4) copy_now<count>(to, from);
  else _Pragma("unroll") for (int at = 0; at < count; at += each) start_copy<bytes>(to + at, from + at);
}

// Until at most `later` batches are under way. The instruction takes a constant, so a smaller one may stand in.
INLINE void wait_for_copies(i32 later) {
  if (later >= 4) wait_for_all_but<4>();
  else if (later >= 2) wait_for_all_but<2>();
  else if (later == 1) wait_for_all_but<1>();
  else wait_for_all_but<0>();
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
