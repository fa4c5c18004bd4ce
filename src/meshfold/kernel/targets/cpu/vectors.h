// Vectors of LANES elements, in the vector extension that g++ and clang share. No header is included,
// which keeps compiles short. A function here takes scalars and vectors alike unless it names Vector.
template <class T, int N> struct VectorOf { typedef T type __attribute__((vector_size(N * sizeof(T)))); };
template <class T, int N = LANES> using Vector = typename VectorOf<T, N>::type;
using Mask = Vector<MaskLane>;  // all ones for true

template <class T> struct Plain { using type = T; };
template <class T> struct Plain<T&> : Plain<T> {};
template <class T> struct Plain<T&&> : Plain<T> {};
template <class T> struct Plain<const T> : Plain<T> {};
template <class V, class = void> struct Traits {
  using Element = V;
  template <class T> using With = T;
  static constexpr int lanes = 1;
};
template <class V> struct Traits<V, decltype(void(V{}[0]))> {
  using Element = typename Plain<decltype(V{}[0])>::type;
  static constexpr int lanes = sizeof(V) / sizeof(Element);
  template <class T> using With = Vector<T, lanes>;
};
template <int bytes> struct Integer { using type = i32; };
template <> struct Integer<8> { using type = i64; };

template <class V> using Element = typename Traits<V>::Element;
template <class T, class V> using Like = typename Traits<V>::template With<T>;  // V's shape, T's type
template <class V> using Bits = Like<typename Integer<sizeof(Element<V>)>::type, V>;
template <class V> constexpr bool is_vector = Traits<V>::lanes > 1;
template <class V> constexpr bool is_float = Element<V>(0.5) != 0;

template <class To, class From> INLINE To reinterpret(From x) {
  static_assert(sizeof(To) == sizeof(From), "");
  To y;
  __builtin_memcpy(&y, &x, sizeof y);
  return y;
}

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;

// Whether V fills one x86 register, for which an instruction can then be named.
#if defined(__AVX512F__) && defined(__AVX512VL__) && defined(__AVX512BW__)
template <class V> constexpr bool in_x86_register = sizeof(V) == 16 || sizeof(V) == 32 || sizeof(V) == 64;
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
template <class V> constexpr bool in_x86_register = sizeof(V) == 16 || sizeof(V) == 32;
#else
template <class V> constexpr bool in_x86_register = false;
#endif

template <class T, class V> INLINE Like<T, V> convert(V x) {
#if defined(__x86_64__) && !defined(__clang__)
  // g++ would widen each half by itself, and join them.
  if constexpr (in_x86_register<V> && in_x86_register<Like<T, V>>) {
    Like<T, V> y;
    if constexpr (same<Element<V>, f32> && same<T, f64>) return ({ asm("vcvtps2pd %1, %0" : "=v"(y) : "vm"(x)); y; });
    if constexpr (same<Element<V>, u16> && same<T, u32>) return ({ asm("vpmovzxwd %1, %0" : "=v"(y) : "vm"(x)); y; });
    if constexpr (same<Element<V>, i32> && same<T, i64>) return ({ asm("vpmovsxdq %1, %0" : "=v"(y) : "vm"(x)); y; });
  }
#endif
  if constexpr (is_vector<V>) return __builtin_convertvector(x, Like<T, V>);
  else return T(x);
}

// Subtracting zero changes no value, not even -0.0.
template <class V> INLINE V filled(Element<V> x) { return x - V{}; }
template <class T> INLINE Vector<T> splat(T x) { return filled<Vector<T>>(x); }
INLINE Mask splat(bool x) { return filled<Mask>(-MaskLane(x)); }

template <class V> INLINE Mask as_mask(V comparison) { return convert<MaskLane>(comparison); }
template <class T> INLINE T select(bool condition, T a, T b) { return condition ? a : b; }
template <class V> INLINE V select(Mask condition, V a, V b) {
  return convert<Element<Bits<V>>>(condition) < 0 ? a : b;
}

template <class T> INLINE Vector<T> lane_numbers() {
  Vector<T> numbers{};
#pragma GCC unroll 16
  for (int lane = 0; lane < LANES; ++lane) numbers[lane] = lane;
  return numbers;
}
INLINE Mask lanes_below(i64 count) { return as_mask(lane_numbers<MaskLane>() < MaskLane(count)); }

template <class F, class V, class... Rest> INLINE V lane_by_lane(F function, V x, Rest... rest) {
  V y{};
#pragma GCC unroll 16
  for (int lane = 0; lane < LANES; ++lane) y[lane] = function(x[lane], rest[lane]...);
  return y;
}

template <class V, class F> INLINE Element<V> across_lanes(V x, F combine) {
  if constexpr (Traits<V>::lanes == 2) {
    return combine(x[0], x[1]);
  } else {
    struct Halves { Vector<Element<V>, Traits<V>::lanes / 2> low, high; };
    const Halves halves = reinterpret<Halves>(x);
    return across_lanes(combine(halves.low, halves.high), combine);
  }
}

// Storage<S> converts between the type S in memory and the type that a kernel computes in.
template <class S, class Wide = S> struct Widening {
  using Raw = S;
  template <class V> INLINE auto decode(V raw) { return convert<Wide>(raw); }
  template <class V> INLINE auto encode(V x) { return convert<S>(x); }
};
template <class S> struct Storage : Widening<S> {};
template <> struct Storage<u8> : Widening<u8, i32> {};
template <> struct Storage<i8> : Widening<i8, i32> {};
template <> struct Storage<i16> : Widening<i16, i32> {};

template <> struct Storage<bool> {
  using Raw = u8;
  INLINE bool decode(u8 raw) { return raw != 0; }
  INLINE Mask decode(Vector<u8> raw) { return as_mask(convert<i32>(raw) != 0); }
  INLINE u8 encode(bool x) { return x; }
  INLINE Vector<u8> encode(Mask x) { return convert<u8>(-x); }
};

template <> struct Storage<bf16> {
  using Raw = u16;
  template <class V> INLINE auto decode(V raw) { return reinterpret<Like<f32, V>>(convert<u32>(raw) << 16); }
  template <class V> INLINE auto encode(V x) {
    using U = Like<u32, V>;
    const U bits = reinterpret<U>(x);
    const U nearest_even = (bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16;
    return convert<u16>(x != x ? filled<U>(0x7fc0u) : nearest_even);
  }
};

template <> struct Storage<f16> {
  using Raw = u16;
  template <class V> INLINE auto decode(V raw) {
    using U = Like<u32, V>;
    using F = Like<f32, V>;
    const U bits = convert<u32>(raw), size = bits & 0x7fffu;
    const U subnormal = reinterpret<U>(convert<f32>(convert<i32>(size)) * 0x1p-24f);
    const U normal = (size << 13) + (size >= 0x7c00u ? filled<U>(224u << 23) : filled<U>(112u << 23));
    return reinterpret<F>((size < 0x400u ? subnormal : normal) | ((bits & 0x8000u) << 16));
  }
  template <class V> INLINE auto encode(V x) {
    using U = Like<u32, V>;
    const U bits = reinterpret<U>(x), size = bits & 0x7fffffffu;
    // Beside 0.5, a float's last place is worth that of a subnormal half.
    const U subnormal = reinterpret<U>(reinterpret<V>(size) + 0.5f) - 0x3f000000u;
    const U normal = (size - (112u << 23) + 0xfffu + ((size >> 13) & 1u)) >> 13;
    const U beyond = size > 0x7f800000u ? filled<U>(0x7e00u) : filled<U>(0x7c00u);
    const U half = size < (113u << 23) ? subnormal : size < (143u << 23) ? normal : beyond;
    return convert<u16>(half | ((bits >> 16) & 0x8000u));
  }
};

template <class S, class V> INLINE V round_to(V x) { return Storage<S>::decode(Storage<S>::encode(x)); }

template <class S> using Raw = typename Storage<S>::Raw;
template <class T> struct Unaligned { typedef T type __attribute__((vector_size(LANES * sizeof(T)), aligned(sizeof(T)))); };

template <class S> INLINE auto load(const S* at) { return Storage<S>::decode(*reinterpret_cast<const Raw<S>*>(at)); }
template <class S, class T> INLINE void store(S* at, T x) { *reinterpret_cast<Raw<S>*>(at) = Storage<S>::encode(x); }

INLINE u64 low_bits(i64 count) { return count <= 0 ? 0 : ~0ULL >> (64 - count); }

// Only the first `count` lanes touch memory; the others load as zero.
template <class S> INLINE auto load(const S* at, i64 stride, i64 count) {
  const Raw<S>* raw = reinterpret_cast<const Raw<S>*>(at);
  Vector<Raw<S>> lanes{};
  if (stride == 1 && count == LANES) {
    lanes = *reinterpret_cast<const typename Unaligned<Raw<S>>::type*>(raw);
#if defined(__AVX512VL__) && defined(__AVX512BW__)
  } else if (stride == 1 && in_x86_register<Vector<Raw<S>>>) {
    if constexpr (in_x86_register<Vector<Raw<S>>>)
      asm("vmovdqu8 %1, %0%{%2%}%{z%}"
          : "=v"(lanes)
          : "m"(*reinterpret_cast<const typename Unaligned<Raw<S>>::type*>(raw)), "Yk"(low_bits(count * sizeof(S))));
#endif
  } else {
#pragma GCC unroll 16
    for (int lane = 0; lane < LANES; ++lane)
      if (lane < count) lanes[lane] = raw[lane * stride];
  }
  return Storage<S>::decode(lanes);
}

template <class S, class V> INLINE void store(S* at, V x, i64 stride, i64 count) {
  Raw<S>* raw = reinterpret_cast<Raw<S>*>(at);
  const Vector<Raw<S>> lanes = Storage<S>::encode(x);
  if (stride == 1 && count == LANES) {
    *reinterpret_cast<typename Unaligned<Raw<S>>::type*>(raw) = lanes;
#if defined(__AVX512VL__) && defined(__AVX512BW__)
  } else if (stride == 1 && in_x86_register<Vector<Raw<S>>>) {
    if constexpr (in_x86_register<Vector<Raw<S>>>)
      asm("vmovdqu8 %1, %0%{%2%}"
          : "+m"(*reinterpret_cast<typename Unaligned<Raw<S>>::type*>(raw))
          : "v"(lanes), "Yk"(low_bits(count * sizeof(S))));
#endif
  } else {
#pragma GCC unroll 16
    for (int lane = 0; lane < LANES; ++lane)
      if (lane < count) raw[lane * stride] = lanes[lane];
  }
}

INLINE void prefetch(const void* at) {
#if defined(__znver4__) || (defined(__znver3__) && defined(__AVX512F__))  // g++ 12 takes a Zen 4 for a Zen 3
  __builtin_prefetch(at, 0, 2);  // on these cores, a tile's passes overlap with a fetch into L2, but not into L1
#else
  __builtin_prefetch(at);
#endif
}

// A store to an output. With `streams`, whole aligned vectors go past the cache, and so need not be read first.
template <class S, class V> INLINE void put(S* at, V x, i64 stride, i64 count, bool streams) {
#if defined(__skylake_avx512__) || defined(__cascadelake__) || defined(__cooperlake__)
  // These cores write past the cache more slowly than into lines that they have asked for in time.
  if (streams && stride == 1) __builtin_prefetch(reinterpret_cast<const char*>(at) + 4096, 1);
#elif defined(__x86_64__)
  using Lanes = Vector<Raw<S>>;
  if constexpr (in_x86_register<Lanes>) {
    if (streams && stride == 1 && count == LANES && reinterpret_cast<u64>(at) % sizeof(Lanes) == 0) {
      asm("vmovntps %1, %0" : "=m"(*reinterpret_cast<Lanes*>(at)) : "v"(Lanes(Storage<S>::encode(x))));
      return;
    }
  }
#endif
  store(at, x, stride, count);
}

INLINE void finish_streaming() {
#if defined(__x86_64__)
  asm volatile("sfence" ::: "memory");
#endif
}
